"""The Celery app. It knows nothing of headroom: its tasks only record what happens to them."""
import contextlib
import mmap
import os
import signal
import time
import uuid
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping

from celery import Celery, exceptions
from kombu import Exchange, Queue
from kombu.common import Broadcast

from .journal import Journal

# The names under which work() is registered, with their options. The setting rig_tasks adds more.
TASKS: dict[str, dict[str, Any]] = {
    "rig.work": {},
    "rig.other": {},
    "rig.late": {"acks_late": True, "reject_on_worker_lost": True},
    "rig.quiet": {"send_events": False},
}


@contextlib.contextmanager
def recorded(task: Any, label: str, memory: int = 0, cpus: float = 0) -> Iterator[Journal]:
    """Write the start and the end of a bound task into the journal."""
    journal = Journal(Path(task.app.conf.rig_directory))
    request = task.request
    headers = {**vars(request), **(request.headers or {})}
    key = uuid.uuid4().hex
    journal.write(
        "start", key=key, label=label, id=request.id, name=task.name, worker=request.hostname,
        host=os.environ["RIG_HOST"], pid=os.getpid(), worker_pid=os.getsid(0), memory=memory,
        cpus=cpus, retries=request.retries, grant=headers.get("headroom_grant"),
        headers={name: headers[name] for name in headers if name.startswith(("request_", "x_"))})
    try:
        yield journal
    finally:
        journal.write("end", key=key)


def _resident(size: int) -> ContextManager[object]:
    """Private memory, all touched. Unlike malloc's, it goes back to the system at the end."""
    if not size:
        return contextlib.nullcontext()
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def work(task: Any, label: str, memory: int = 0, cpus: float = 0, seconds: float = 0,
         hold: bool = False, allocate: int = 0, ending: str = "", times: int = 1,
         payload: object = None) -> str:
    """Touch `allocate` bytes, sleep, and with `hold` wait for Journal.release(label).

    The first `times` runs of this label end as `ending` says. `payload` only travels.
    """
    with recorded(task, label, memory, cpus) as journal, _resident(allocate):
        time.sleep(seconds)
        while hold and not journal.is_released(label):
            time.sleep(0.02)
    if ending and len(journal.runs(label)) <= times:
        _end(task, ending)
    return label


def _end(task: Any, ending: str) -> None:
    if ending == "retry":
        raise task.retry(countdown=0, max_retries=None)
    if ending == "retry_later":
        raise task.retry(countdown=1, max_retries=None)
    if ending == "replace":
        label = task.request.args[0]
        raise task.replace(task.si(f"{label}-replacement"))
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise {
        "fail": ValueError("as asked"),
        "ignore": exceptions.Ignore(),
        "reject": exceptions.Reject(requeue=False),
        "requeue": exceptions.Reject(requeue=True),
        "exit": SystemExit(1),
        "memory_error": MemoryError(),
    }[ending]


def empty() -> None:
    pass


def _queue(name: str, exchange: str = "", type: str = "direct", **options: Any) -> Any:
    if type == "broadcast":
        return Broadcast(name)
    options.setdefault("routing_key", name)
    return Queue(name, Exchange(exchange or name, type), **options)


def make_app(settings: Mapping[str, Any]) -> Any:
    """`settings` are Celery's, as JSON can carry them: task_queues is a list of _queue's keywords.

    Celery's own `imports` loads a module of further tasks.
    """
    app = Celery("rig", set_as_current=False)
    app.conf.update(settings)
    if "task_queues" in settings:
        app.conf.task_queues = [_queue(**queue) for queue in settings["task_queues"]]
    for name, options in {**TASKS, **settings.get("rig_tasks", {})}.items():
        app.task(name=name, bind=True, shared=False, **options)(work)
    app.task(name="rig.empty", shared=False)(empty)
    return app
