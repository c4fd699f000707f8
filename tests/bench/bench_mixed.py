"""How near the best possible schedule a mixed workload ends, and what Celery alone would need."""
import itertools
import time

from rig import GIB, workload

PEAK = "GiB peak on a host"
RATIO = "times the lower bound"


def run_batch(bench, kind, seed, admission):
    jobs = workload.batch(seed)
    with bench.site(kind) as site:
        workload.start_fleet(site, 1024, admission)
        site.send("connect")
        site.journal.wait_ended("connect")
        began = time.time()
        for job in jobs:
            site.send(job.label, f"{job.size}G", seconds=job.seconds)
        site.journal.wait_ended(*(job.label for job in jobs))
        took = max(run.end for run in site.journal.runs()) - began
        return {PEAK: max(map(site.journal.peak, workload.HOSTS)) / GIB,
                RATIO: took / workload.lower_bound(jobs)}


def compare_on(bench, kind):
    peaks = []

    def batches(admission):
        seeds = itertools.count(1)

        def next_batch():
            result = run_batch(bench, kind, next(seeds), admission)
            if admission:
                peaks.append(result[PEAK])
            return result
        return next_batch

    medians = bench.compare(
        f"Batches of 36 tasks of 1 to 20 GiB, two hosts of 32 GiB and 6 slots, on {kind}",
        {"stock Celery": batches(False), "headroom": batches(True)})
    bench.target(f"{kind}: highest peak, GiB", max(peaks), at_most=workload.CAPACITY)
    bench.target(f"{kind}: time / lower bound", medians["headroom"][RATIO], at_most=1.25)


def run(bench):
    for kind in ("redis", "rabbitmq"):
        compare_on(bench, kind)
