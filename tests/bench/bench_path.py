"""The whole path on Redis (publish, hold, admit, pop, end event), beside bare LPUSH and BRPOP."""
import time
from functools import partial

from standins import HOSTS, Standins, cpu_seconds

WORKERS = 100


def measure(bench, count, admitted):
    with bench.site() as site:
        processes = {"Redis": site.broker.redis}
        if admitted:
            processes["headroom"] = site.headroom(HOSTS)
        workers = Standins(bench, site, WORKERS, mode="celery" if admitted else "bare")
        workers.run_tasks(2000)  # headroom learns that the task is short
        before = {name: cpu_seconds(process) for name, process in processes.items()}
        start = time.monotonic()
        workers.run_tasks(count)
        if admitted:
            site.door.wait_for(lambda: not site.door.state.exists("headroom:leases"), "to end all")
        return {"tasks/s": count / (time.monotonic() - start),
                **{f"µs of CPU a task, {name}": (cpu_seconds(process) - before[name]) / count * 1e6
                   for name, process in processes.items()}}


def run(bench):
    count = bench.size(100_000, 20_000)
    found = bench.compare(f"Publish to end event on Redis, with stand-ins for {WORKERS} workers",
                          {"bare LPUSH and BRPOP": partial(measure, bench, count, False),
                           "headroom": partial(measure, bench, count, True)})
    rate = found["headroom"]["tasks/s"]
    bench.target("tasks a second", rate, at_least=10_000)
    bench.target("ratio to bare", rate / found["bare LPUSH and BRPOP"]["tasks/s"])
