"""What a backlog costs: a million held tasks of 5,000 sizes, and a tenth of that."""
import contextlib
import statistics
import time
from functools import partial

from standins import HOSTS, Standins, mebibytes

SIZES = 5000
SMALLEST = 2048  # mebibytes, which is more than the reservation leaves
MEMORY, START, RESTART = "MiB, at the peak", "ms for a task that fits", "s, restart to admission"


def seconds_to_run(site, events, start):
    """From `start` until a small task, published now, has run."""
    site.send("fits", "1M")
    assert events.get_message(timeout=60), "the task that fits did not run"
    return time.monotonic() - start


def measure(bench, site, events, scheduler):
    starts = [seconds_to_run(site, events, time.monotonic()) for _ in range(21)]
    memory = mebibytes(scheduler, "VmHWM")
    scheduler.kill()
    start = time.monotonic()
    scheduler.start()
    return {MEMORY: memory, START: statistics.median(starts) * 1000,
            RESTART: seconds_to_run(site, events, start)}


def run(bench):
    most = bench.size(1_000_000, 50_000)
    with bench.site() as site, contextlib.closing(site.broker.redis.client.pubsub()) as events:
        # Else the oldest task would claim the only host.
        options = {"proxy": {"claim_after": "24h"}}
        door = site.headroom(HOSTS, args=["--only", "door"], **options)
        scheduler = site.headroom(HOSTS, args=["--only", "scheduler"], **options)
        workers = Standins(bench, site, 1)
        door.run("reserve", "most", "--host", "standin-0", "--memory", "63G")
        events.subscribe("/0.celeryev/task.multi")
        events.get_message(timeout=60)
        held = 0
        for count in (most // 10, most):
            workers.publish(count - held, SMALLEST, SIZES)
            held = count
            door.wait_stats(lambda stats: stats["tasks"]["held"] == held, "all held", 600)
            found = bench.measure(f"{count:,} held tasks of {SIZES:,} sizes",
                                  partial(measure, bench, site, events, scheduler))
            door.wait_tasks(held=held)
        bench.target("MiB, door and scheduler together",
                     found[MEMORY] + mebibytes(door, "VmHWM"), at_most=32)
        bench.target(START, found[START], at_most=50)
        bench.target(RESTART, found[RESTART], at_most=3)
