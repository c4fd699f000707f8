"""Starts with no host at all, and lets the autoscaler follow a burst of work up and down."""
import signal
import sys
import time
from typing import Any

from rig import GIB, Site
from rig.cloud import Cloud

SETTINGS = """
max_hosts = 3
interval = 1s
wait = 2s
stabilise = 5s
idle = 3s

[template small]
memory = 8G
slots = 2

[template large]
memory = 32G
slots = 4
"""
SIZES = [20] * 2 + [4] * 12
SECONDS = 2
TIME_LIMIT = 180


def describe(stats: Any) -> str:
    machines = [f"{name} ({machine['state']})"
                for name, machine in stats["autoscale"]["machines"].items()]
    return (f"{stats['tasks']['held']:2} held, {stats['tasks']['running']} running; "
            f"hosts: {', '.join(machines) or 'none'}")


def follow(site: Site, cloud: Cloud) -> None:
    daemon = cloud.headroom(SETTINGS)
    for number, size in enumerate(SIZES):
        site.send(str(number), f"{size}G", seconds=SECONDS)
    began = time.monotonic()
    told: set[str] = set()
    last = ""
    while (elapsed := time.monotonic() - began) < TIME_LIMIT:
        stats = daemon.wait_stats(lambda stats: stats["autoscale"])
        lines = [each["text"] for each in reversed(stats["autoscale"]["decisions"])
                 if each["text"] not in told]
        told.update(lines)
        if describe(stats) != last:
            lines.append("  " + (last := describe(stats)))
        for line in lines:
            print(f"{elapsed:5.1f} s  {line}", flush=True)
        if len(site.journal.ended()) == len(SIZES) and not stats["autoscale"]["machines"]:
            return
        time.sleep(0.5)
    raise TimeoutError("the work did not end, or a host was not removed")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{len(SIZES)} tasks that request {min(SIZES)}G or {max(SIZES)}G, and no host. The "
          "provider's machines are real Celery\nworkers on this one, of templates small (8G) and "
          "large (32G).\n", flush=True)
    with Site.private("redis") as site:
        follow(site, Cloud(site))
        print("\nBy the tasks' own records:")
        for host in sorted({run.host for run in site.journal.runs()}):
            count = sum(run.host == host for run in site.journal.runs())
            print(f"  {host} ran {count} tasks, at most {site.journal.peak(host) / GIB:g}G at once")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nInterrupted; everything that the demo started has been stopped.")
    except (OSError, RuntimeError) as error:
        sys.exit(f"The demo failed: {error}")
