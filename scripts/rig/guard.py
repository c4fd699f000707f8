"""Ends the process groups that its parent leaves behind, however the parent dies.

It reads "+ID" and "-ID" lines until the pipe closes.
"""
import contextlib
import os
import signal
import sys


def main() -> None:
    groups = set()
    for line in sys.stdin:
        if line[0] == "+":
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
