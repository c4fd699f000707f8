"""The mixed workload of the demo and the benchmark: large and small tasks on two hosts.

Sizes are in units: GiB for the benchmark, and far less for the demo, whose tasks allocate them.
"""
import random
from dataclasses import dataclass

from .site import Site
from .worker import Worker

HOSTS = ("alpha", "beta")
CAPACITY = 32
WORKERS_PER_HOST = 2
SLOTS_PER_WORKER = 3


@dataclass
class Job:
    label: str
    size: int
    seconds: float


def batch(seed: int) -> list[Job]:
    draw = random.Random(seed)
    return [Job(f"{seed}-{number}", draw.randint(1, 20), draw.uniform(0.3, 0.9))
            for number in range(36)]


def lower_bound(jobs: list[Job]) -> float:
    """No schedule is shorter than any of these."""
    by_memory = sum(job.size * job.seconds for job in jobs) / CAPACITY
    by_slots = sum(job.seconds for job in jobs) / (WORKERS_PER_HOST * SLOTS_PER_WORKER)
    too_large_to_share = sum(job.seconds for job in jobs if 2 * job.size > CAPACITY)
    return max(by_memory, by_slots, too_large_to_share) / len(HOSTS)


def start_fleet(site: Site, unit_mib: int, admission: bool) -> dict[str, list[Worker]]:
    """Start each host's workers, behind headroom if `admission`."""
    if admission:
        site.headroom({host: f"memory = {CAPACITY * unit_mib}M" for host in HOSTS})
    fleet = {host: [site.worker(f"w{number + 1}@{host}", SLOTS_PER_WORKER, wait=False)
                    for number in range(WORKERS_PER_HOST)] for host in HOSTS}
    for workers in fleet.values():
        for worker in workers:
            worker.wait_ready()
    if site.door:
        site.door.wait_workers(**{host: WORKERS_PER_HOST for host in HOSTS})
    return fleet
