"""A child process, with a log file and a process group of its own."""
import contextlib
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Callable, Mapping, Protocol, Sequence

from .programs import SCRIPTS
from .wait import PATIENCE, wait_until


class Child(Protocol):
    pid: int

    def poll(self) -> int | None: ...


@functools.cache
def _guard() -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "-IS", SCRIPTS / "rig/guard.py"], bufsize=0,
                            stdin=subprocess.PIPE, start_new_session=True)


def _tell_guard(line: str) -> None:
    pipe = _guard().stdin
    assert pipe
    pipe.write(f"{line}\n".encode())


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Ours, less what would point Celery or RabbitMQ at somebody's real broker."""
    kept = {name: value for name, value in os.environ.items()
            if not name.startswith(("CELERY_", "RABBITMQ_"))}
    return {**kept, "PYTHONPATH": str(SCRIPTS), "C_FORCE_ROOT": "1", **extra}


class Process:
    """May be started again after it has ended; the log then goes on."""

    def __init__(self, argv: Sequence[str | Path], log_path: Path,
                 env: Mapping[str, str] | None = None) -> None:
        self.argv = [str(word) for word in argv]
        self.log_path = log_path
        self.env = dict(env or {})
        self._child: Child | None = None
        self._guarded = False

    def _spawn(self) -> Child:
        with self.log_path.open("ab") as log:
            return subprocess.Popen(self.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                                    cwd=self.log_path.parent, env=environment(self.env),
                                    start_new_session=True)

    def launch(self) -> None:
        """Start, without waiting for anything."""
        assert not self.alive, f"{self.log_path.stem} is running already"
        self._end_group()
        self._child = self._spawn()
        self._guarded = True
        _tell_guard(f"+{self.pid}")

    def ready(self) -> bool:
        return True

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def wait_ready(self, timeout: float = 2 * PATIENCE) -> None:
        self.wait_for(self.ready, "to start", timeout)

    def wait_for(self, probe: Callable[[], object], what: str, timeout: float = PATIENCE) -> None:
        """Like wait_until, but give up as soon as the process has ended."""
        def check() -> object:
            ended = not self.alive
            if not (value := probe()) and ended:
                raise RuntimeError(f"{self.log_path.stem} ended with status {self.status}:\n"
                                   + self.log[-3000:])
            return value
        wait_until(check, f"{self.log_path.stem} {what}", timeout)

    def wait_log(self, text: str, timeout: float = PATIENCE) -> None:
        self.wait_for(lambda: text in self.log, f"to log {text!r}", timeout)

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def status(self) -> int | None:
        """The exit status, or minus the signal; None until it has ended."""
        return self._child.poll() if self._child else None

    @property
    def alive(self) -> bool:
        return self._child is not None and self.status is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def signal(self, number: int) -> None:
        """Signal the main process alone."""
        if self.alive:
            os.kill(self.pid, number)

    def _signal_group(self, number: int) -> None:
        if self._guarded:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _end_group(self) -> None:
        if self._guarded:
            self._signal_group(signal.SIGKILL)
            self._guarded = False
            _tell_guard(f"-{self.pid}")

    def pause(self) -> None:
        self._signal_group(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_group(signal.SIGCONT)

    def wait(self, timeout: float = PATIENCE) -> int | None:
        wait_until(lambda: not self.alive, f"{self.log_path.stem} to end", timeout)
        return self.status

    def stop(self, timeout: float = PATIENCE) -> int | None:
        """Send SIGTERM and return the exit status."""
        # In this order: a SIGCONT while LeakSanitizer checks an ending process hangs it.
        self.resume()
        self.signal(signal.SIGTERM)
        try:
            return self.wait(timeout)
        finally:
            self._end_group()

    def kill(self) -> None:
        """SIGKILL, for its children too."""
        self._end_group()
        self.wait()

    def close(self) -> None:
        self.kill()
