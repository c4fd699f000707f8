"""Runs one workload on two small hosts, first without headroom and then through it."""
import argparse
import contextlib
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from rig import MIB, Site, Worker, workload
from rig.rabbitmq import Node, private_node

UNIT_MIB = 8
CAPACITY = workload.CAPACITY * UNIT_MIB * MIB
# As in real use, a request leaves a margin over what the task takes.
USED_SHARE = 0.95
JOBS = workload.batch(seed=1)
# Slow enough for the eye.
STRETCH = 2
TIME_LIMIT = 120

CAPACITY_COLUMNS = 14
BAR_COLUMNS = 44
LIVE = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
BOLD, RED, GREEN, FAINT = "1", "31", "32", "2"


def paint(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if LIVE and not os.environ.get("NO_COLOR") else text


def mib(size: int) -> str:
    return f"{size // MIB}M"


def bar(size: int) -> str:
    """Memory, with a mark at the capacity."""
    filled = min(round(size / CAPACITY * CAPACITY_COLUMNS), BAR_COLUMNS)
    within = min(filled, CAPACITY_COLUMNS)
    beyond = ("#" * (filled - within)).ljust(BAR_COLUMNS - CAPACITY_COLUMNS)
    return (paint("#" * within, GREEN) + paint("." * (CAPACITY_COLUMNS - within), FAINT) + "|"
            + paint(beyond, RED))


def private_memory(pid: int) -> int:
    _, resident, from_files = map(int, Path(f"/proc/{pid}/statm").read_text().split()[:3])
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")


class Gauge:
    """What the kernel says that a host's pool processes hold, beyond what they held when idle."""

    def __init__(self, pids: list[int]) -> None:
        self._idle = {pid: private_memory(pid) for pid in pids}
        self.now = self.peak = 0

    def sample(self) -> None:
        # Two passes, or memory that one task frees and the next takes meanwhile would count twice.
        first = {pid: private_memory(pid) for pid in self._idle}
        self.now = sum(max(min(first[pid], private_memory(pid)) - idle, 0)
                       for pid, idle in self._idle.items())
        self.peak = max(self.peak, self.now)


def pool_pids(site: Site, workers: list[Worker]) -> list[int]:
    replies = site.client().app.control.inspect([each.name for each in workers], timeout=30).stats()
    return [pid for stats in replies.values() for pid in stats["pool"]["processes"]]


class Progress:
    """Redraws in place on a terminal, and elsewhere prints a line now and then."""

    def __init__(self) -> None:
        self._height = 0
        self._next = 0.0

    def show(self, elapsed: float, done: int, running: int, gauges: dict[str, Gauge]) -> None:
        if elapsed < self._next and done < len(JOBS):
            return
        self._next = elapsed + (0.1 if LIVE else 2)
        counts = (f"  {elapsed:4.1f} s  {done:2} done, {running:2} running, "
                  f"{len(JOBS) - done - running:2} waiting")
        if not LIVE:
            print(counts, *(f"  {host} {mib(gauge.now):>4}" for host, gauge in gauges.items()),
                  flush=True)
            return
        lines = [f"  {host:<6}{bar(gauge.now)} {mib(gauge.now):>5}, peak {mib(gauge.peak)}"
                 for host, gauge in gauges.items()] + [counts]
        print("\x1b[F" * self._height + "\x1b[K\n".join([*lines, ""]), end="", flush=True)
        self._height = len(lines)


@dataclass
class Outcome:
    title: str
    peaks: dict[str, int]
    reason: str  # one of headroom's reasons for a wait


def send_jobs(site: Site) -> None:
    for job in JOBS:
        size = job.size * UNIT_MIB
        site.send(job.label, f"{size}M", seconds=job.seconds * STRETCH,
                  allocate=int(size * MIB * USED_SHARE))


def reason_for_waiting(site: Site) -> str:
    stats = site.door and site.door.stats()
    reasons = [line["why"] for line in stats["waiting"]] if stats else []
    return next((str(why) for why in reasons if why.startswith("needs")), "")


def run_workload(title: str, site: Site, admission: bool) -> Outcome:
    fleet = workload.start_fleet(site, UNIT_MIB, admission)
    gauges = {host: Gauge(pool_pids(site, workers)) for host, workers in fleet.items()}
    progress = Progress()
    reason = ""
    began = time.monotonic()
    send_jobs(site)
    done = 0
    while done < len(JOBS):
        if (elapsed := time.monotonic() - began) > TIME_LIMIT:
            raise TimeoutError(f"only {done} of {len(JOBS)} tasks ended")
        done = len(site.journal.ended())
        for gauge in gauges.values():
            gauge.sample()
        progress.show(elapsed, done, len(site.journal.running()), gauges)
        reason = reason or reason_for_waiting(site)
        time.sleep(0.02)
    return Outcome(title, {host: gauge.peak for host, gauge in gauges.items()}, reason)


def report(outcomes: list[Outcome]) -> None:
    print(paint("\nMeasured peak memory", BOLD))
    for outcome in outcomes:
        print(f"  {outcome.title}")
        for host, peak in outcome.peaks.items():
            verdict = (paint("fits", GREEN) if peak <= CAPACITY
                       else paint(f"{peak / CAPACITY:.1f}x", RED))
            print(f"    {host:<6}{bar(peak)} {mib(peak):>5} of {mib(CAPACITY)}  {verdict}")


def demonstrate(kind: str, node: Node | None) -> list[Outcome]:
    outcomes = []
    for title, admission in (("Celery alone", False), ("Through headroom", True)):
        remark = ": the same workers and tasks, with another port in broker_url" * admission
        print(f"\n{paint(title, BOLD)}{remark}", flush=True)
        with Site.private(kind, node) as site:
            outcomes.append(run_workload(title, site, admission))
        if outcomes[-1].reason:
            print(f"  Why one task waited: {outcomes[-1].reason}")
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("broker", nargs="?", choices=["redis", "rabbitmq"], default="redis")
    kind = parser.parse_args().broker
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    sizes = [job.size * UNIT_MIB for job in JOBS]
    print(f"Two hosts of {mib(CAPACITY)}, each with {workload.WORKERS_PER_HOST} Celery workers of "
          f"{workload.SLOTS_PER_WORKER} processes, on a private "
          f"{'Redis' if kind == 'redis' else 'RabbitMQ'}.\n"
          f"{len(JOBS)} tasks request {min(sizes)}M to {max(sizes)}M, and really allocate "
          f"{USED_SHARE:.0%} of it.", flush=True)
    with contextlib.ExitStack() as stack:
        node = None
        if kind == "rabbitmq":
            print("Starting RabbitMQ takes a few seconds.", flush=True)
            node = stack.enter_context(private_node())
        outcomes = demonstrate(kind, node)
    report(outcomes)
    return int(max(outcomes[-1].peaks.values()) > CAPACITY)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("\nInterrupted; everything that the demo started has been stopped.")
    except (OSError, RuntimeError) as error:
        sys.exit(f"The demo failed: {error}")
