"""The workers' tasks, and the record of the publishes that the broker has acknowledged."""
import time
from pathlib import Path

from celery import exceptions, shared_task

from rig.tasks import recorded


def note_acknowledged(directory, name, task_id, retries):
    with Path(directory, "acknowledged").open("ab", buffering=0) as file:
        file.write(f"{name} {task_id} {retries}\n".encode())


def read_acknowledged(directory):
    """The task's name for each attempt, which is an id and a number of retries."""
    lines = map(str.split, Path(directory, "acknowledged").read_text().splitlines())
    return {(task_id, int(retries)): name for name, task_id, retries in lines}


def work(task, memory, seconds, ending):
    with recorded(task, task.request.id, memory):
        time.sleep(seconds)
    if ending == "fail":
        raise ValueError("as asked")
    if ending == "ignore":
        raise exceptions.Ignore()
    if ending == "retry" and not task.request.retries:
        retry = task.retry(countdown=0, throw=False)
        note_acknowledged(task.app.conf.rig_directory, task.name, task.request.id, 1)
        raise retry


EARLY, LATE = "chaos.early", "chaos.late"
shared_task(name=EARLY, bind=True, throws=(ValueError,))(work)
shared_task(name=LATE, bind=True, throws=(ValueError,), acks_late=True,
            reject_on_worker_lost=True)(work)
