"""Light stand-ins for workers and publishers on Redis, and what processes cost."""
import os
import resource
import subprocess
from pathlib import Path

from rig import MIB, Process

HOSTS = {"standins": "memory = 64G\nhostnames = standin-*"}


class Standins(Process):
    """They use `port`, else the site's door, which is waited for, else its broker.

    See redis_workers.c."""

    def __init__(self, bench, site, hosts, each=1, mode="celery", port=None):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._bench = bench
        self._port = str(port or (site.door or site.broker).port)
        self._expected = 0
        super().__init__([bench.build / "bench/redis_workers", self._port, hosts, each, mode],
                         site.path("workers"))
        site.start(self)
        if site.door:
            site.door.wait_for(lambda: _open_workers(site.door) == hosts * each, "to find all", 120)

    def publish(self, count, mebibytes=1, sizes=1, padding=0):
        subprocess.run([self._bench.build / "bench/redis_publisher", self._port,
                        *map(str, (count, mebibytes, sizes, padding))], check=True)

    def run_tasks(self, count, at_once=True, **keywords):
        """Publish, and wait until exactly that many more are done.

        Unless `at_once`, the workers are paused until the last is published."""
        self._expected += count
        if not at_once:
            self.pause()
        self.publish(count, **keywords)
        self.resume()
        self.wait_for(lambda: self.log.split()[-1:] == [str(self._expected)], "to finish", 300)


def _open_workers(daemon):
    stats = daemon.stats()
    return stats and sum(host["workers"] for host in stats["hosts"].values())


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def mebibytes(process, field="VmRSS"):
    """Resident memory; VmHWM gives its peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / MIB
