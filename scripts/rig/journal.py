"""What the tasks themselves record: the evidence for overcommit, loss and duplicates.

The journal is one file that every process appends to, so its order is the order of events.
"""
import json
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable
from urllib.parse import quote

from .wait import PATIENCE, wait_until


@dataclass
class Run:
    """One attempt of a task."""
    key: str
    label: str
    id: str
    name: str
    worker: str
    host: str
    pid: int
    worker_pid: int
    memory: int  # bytes, as the sender declared them; headers may have been lost on the way
    cpus: float
    retries: int
    headers: dict[str, Any]  # those that start with "request_" or "x_"
    grant: dict[str, list[int]] | None
    start: float
    end: float | None = None
    killed: bool = False  # the end is that of its process


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / "journal.jsonl"
        self._path.touch()
        self._offset = 0
        self._runs: list[Run] = []
        self._open: dict[str, Run] = {}
        self._history: list[tuple[Run, bool]] = []  # True for a start
        self._ready: set[int] = set()

    def write(self, event: str, **facts: object) -> None:
        line = json.dumps({"event": event, "time": time.time(), **facts}, default=repr)
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode() + b"\n")

    def _read(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break  # It is being written, and its rest would look like a line.
                self._offset += len(line)
                self._apply(**json.loads(line))

    def _apply(self, event: str, time: float, **facts: Any) -> None:
        if event == "start":
            run = Run(start=time, **facts)
            self._runs.append(run)
            self._open[run.key] = run
            self._history.append((run, True))
        elif event == "ready":
            self._ready.add(facts["pid"])
        else:
            for run in [run for run in self._open.values() if _matches(run, facts)]:
                run.end = time
                run.killed = "key" not in facts
                del self._open[run.key]
                self._history.append((run, False))

    def is_ready(self, worker_pid: int) -> bool:
        self._read()
        return worker_pid in self._ready

    def runs(self, label: str | None = None) -> list[Run]:
        """In the order in which they started."""
        self._read()
        return [run for run in self._runs if label in (None, run.label)]

    def started(self) -> list[str]:
        return [run.label for run in self.runs()]

    def running(self) -> list[str]:
        return [run.label for run in self.runs() if run.end is None]

    def ended(self) -> list[str]:
        return [run.label for run in self.runs() if run.end is not None]

    def wait_started(self, *labels: str, times: int = 1, timeout: float = PATIENCE) -> Run:
        """Wait for each to have started `times` times. Return that run of the last one."""
        return self._wait(self.started, "start", labels, times, timeout)

    def wait_ended(self, *labels: str, times: int = 1, timeout: float = PATIENCE) -> Run:
        return self._wait(self.ended, "end", labels, times, timeout)

    def _wait(self, listing: Callable[[], list[str]], verb: str, labels: tuple[str, ...],
              times: int, timeout: float) -> Run:
        def missing() -> list[str]:
            counts = Counter(listing())
            return [label for label in labels if counts[label] < times]
        try:
            wait_until(lambda: not missing(), timeout=timeout)
        except TimeoutError:
            raise TimeoutError(f"waited {timeout:g} s for {missing()[:20]} to {verb}; "
                               f"running: {self.running()}") from None
        return self.runs(labels[-1])[times - 1]

    def peak(self, host: str, of: Callable[[Run], float] = lambda run: run.memory) -> float:
        """The most that ran at once on `host`: declared memory, unless `of` says otherwise."""
        self._read()
        level = highest = 0.0
        for run, starts in self._history:
            if run.host == host:
                level += of(run) if starts else -of(run)
                highest = max(highest, level)
        return highest

    def _gate(self, label: str) -> Path:
        return self.directory / f"released-{quote(label, safe='')}"

    def release(self, *labels: str) -> None:
        """Let tasks that were sent with hold=True end."""
        for label in labels:
            self._gate(label).touch()

    def is_released(self, label: str) -> bool:
        return self._gate(label).exists()

    def note_death(self, **facts: object) -> None:
        """End the runs with this `pid` or `worker_pid`, which cannot say so themselves."""
        self.write("end", **facts)

    def kill(self, run: Run) -> None:
        """SIGKILL the pool child that is running `run`."""
        os.kill(run.pid, signal.SIGSTOP)
        self.note_death(pid=run.pid)
        os.kill(run.pid, signal.SIGKILL)


def _matches(run: Run, facts: dict[str, Any]) -> bool:
    return all(getattr(run, name) == value for name, value in facts.items())
