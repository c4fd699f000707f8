"""Waiting for conditions."""
import time
from typing import Callable, TypeVar

T = TypeVar("T")

# Only a failure waits this long, so it can allow for a very busy machine.
PATIENCE = 60.0


def wait_until(probe: Callable[[], T | None], what: str = "a condition",
               timeout: float = PATIENCE) -> T:
    """Return the first true value of `probe`."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return value


def holds_for(seconds: float, probe: Callable[[], object], what: str = "a condition") -> None:
    """Check that `probe` stays true: the way to show that something does not happen."""
    deadline = time.monotonic() + seconds
    while probe():
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)
    raise AssertionError(f"no longer true: {what}")
