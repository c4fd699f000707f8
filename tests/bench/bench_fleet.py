"""What an idle fleet costs: 1,000 hosts with 4,000 stand-in workers, and a tenth of that.

The door's part is relaying each worker's BRPOP, once a second, and the heartbeats; so HAProxy
is given the same workers.
"""
import re
import time
from functools import partial

from haproxy import start_haproxy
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


def relay_share(process, seconds):
    before = cpu_seconds(process)
    time.sleep(seconds)
    return (cpu_seconds(process) - before) / seconds * 100


def compare_haproxy(bench, hosts, seconds, door_share):
    workers = hosts * WORKERS_A_HOST
    with bench.site() as site:
        haproxy = start_haproxy(site, workers + 100)
        Standins(bench, site, hosts, WORKERS_A_HOST, port=haproxy.port)
        redis = site.broker.redis.client
        haproxy.wait_for(lambda: redis.info()["connected_clients"] > workers, "to relay all", 120)
        found = bench.compare(f"The same {workers:,} workers behind a blind relay",
                              {"HAProxy": partial(relay_share, haproxy, seconds)}, "% of a core")
    bench.target("the door's share, over HAProxy's", door_share / found["HAProxy"])


def run(bench):
    seconds = bench.size(20, 5)
    for hosts in (100, 1000):
        with bench.site() as site:
            door = site.headroom(HOSTS, args=["--only", "door"])
            scheduler = site.headroom(HOSTS, args=["--only", "scheduler"])
            Standins(bench, site, hosts, WORKERS_A_HOST)
            found = bench.measure(f"{hosts:,} idle hosts with {hosts * WORKERS_A_HOST:,} workers",
                                  partial(measure, door, scheduler, seconds))
    bench.target(AGE, found[AGE], at_most=1)
    bench.target("% of a core, door and scheduler together", found[CPU] + found[DOOR_CPU],
                 at_most=10)
    compare_haproxy(bench, hosts, seconds, found[DOOR_CPU])
