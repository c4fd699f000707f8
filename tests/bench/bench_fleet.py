"""What an idle fleet costs: 1,000 hosts with 4,000 stand-in workers, and a tenth of that.

The door's part is relaying each worker's BRPOP, once a second, and the heartbeats.
"""
import re
import time
from functools import partial

from standins import HOSTS, Standins, cpu_seconds, mebibytes

WORKERS_A_HOST = 4
AGE, CPU, DOOR_CPU = "s, oldest stats", "% of a core, scheduler", "% of a core, door"


def stats_age(daemon):
    """Reads only the start of the stats, so as not to be a load itself."""
    text = daemon.state.getrange("headroom:stats", 0, 100)
    return time.time() - float(re.search(rb'"updated": ?([\d.]+)', text)[1])


def measure(door, scheduler, seconds):
    before = {unit: cpu_seconds(process) for unit, process in ((CPU, scheduler), (DOOR_CPU, door))}
    start, age = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        age = max(age, stats_age(door))
        time.sleep(0.02)
    return {AGE: age, CPU: (cpu_seconds(scheduler) - before[CPU]) / elapsed * 100,
            DOOR_CPU: (cpu_seconds(door) - before[DOOR_CPU]) / elapsed * 100,
            "MiB, scheduler": mebibytes(scheduler)}


def run(bench):
    for hosts in (100, 1000):
        with bench.site() as site:
            door = site.headroom(HOSTS, args=["--only", "door"])
            scheduler = site.headroom(HOSTS, args=["--only", "scheduler"])
            Standins(bench, site, hosts, WORKERS_A_HOST)
            found = bench.measure(f"{hosts:,} idle hosts with {hosts * WORKERS_A_HOST:,} workers",
                                  partial(measure, door, scheduler, bench.size(20, 5)))
    bench.target(AGE, found[AGE], at_most=1)
    bench.target("% of a core, door and scheduler together", found[CPU] + found[DOOR_CPU],
                 at_most=10)
