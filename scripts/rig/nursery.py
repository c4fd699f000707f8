"""Starts `celery` commands by forking a process that has imported Celery already.

Importing is most of what a worker costs to start. Each child then runs Celery's own main().
"""
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from .process import environment
from .wait import wait_until

PRELOADED = """
    celery.bin.celery celery.apps.worker celery.app.amqp celery.app.control celery.app.events
    celery.app.log celery.app.builtins celery.backends.redis celery.concurrency.prefork
    celery.concurrency.solo celery.concurrency.thread celery.events.state celery.fixups.django
    celery.loaders.app celery.worker.autoscale celery.worker.components celery.worker.consumer
    celery.worker.strategy kombu.transport.pyamqp kombu.transport.redis
""".split()

_lock = threading.Lock()


@functools.cache
def _server() -> "subprocess.Popen[str]":
    return subprocess.Popen([sys.executable, "-c", "from rig.nursery import serve; serve()"],
                            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1,
                            env=environment({}), cwd="/", start_new_session=True)


def _ask(**request: object) -> Any:
    with _lock:
        server = _server()
        assert server.stdin and server.stdout
        print(json.dumps(request), file=server.stdin)
        return json.loads(server.stdout.readline())


class Forked:
    """Stands where a subprocess.Popen would."""

    def __init__(self, arguments: list[str], log_path: Path, env: dict[str, str]) -> None:
        self.pid: int = _ask(arguments=arguments, log=str(log_path), env=env)
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            self._status = _ask(reap=self.pid)
        return self._status


def _become_celery(arguments: list[str], log: str, env: dict[str, str]) -> None:
    os.setsid()
    os.chdir(Path(log).parent)
    with open(os.devnull) as nothing, open(log, "a") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    sys.path += os.environ["PYTHONPATH"].split(os.pathsep)
    sys.argv = ["celery", *arguments]
    importlib.import_module("celery.__main__").main()


def serve() -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        if "reap" in request:
            pid, status = os.waitpid(request["reap"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            _become_celery(**request)
            return
        else:
            # Only once it leads a process group can the caller end it as one.
            wait_until(lambda: os.getpgid(answer or 0) == answer, "a new process group")
        print(json.dumps(answer), flush=True)
