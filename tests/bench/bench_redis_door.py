"""What the Redis door costs, beside no proxy, twemproxy and HAProxy."""
import contextlib
import csv
import json
import resource
import shutil
import socket
import subprocess
from functools import partial

from haproxy import start_haproxy
from rig import Process, free_port
from rig.ports import is_listening
from standins import TASK_BYTES, mebibytes

DOOR_ONLY = ["--only", "door"]


def task_of(site, size):
    """What Celery really publishes, with its body padded to make `size` bytes in all."""
    site.client(direct=True).app.send_task("t", [1], headers={"request_memory": "5G"})
    task = json.loads(site.broker.redis.client.rpop("celery"))
    task["body"] += "ICAg" * ((size - len(json.dumps(task))) // 4)
    return json.dumps(task)


def start_twemproxy(site):
    port = free_port()
    conf = site.path("twemproxy", ".yml")
    conf.write_text(f"broker:\n  listen: 127.0.0.1:{port}\n  redis: true\n"
                    f"  servers:\n   - 127.0.0.1:{site.broker.port}:1\n")
    program = shutil.which("nutcracker") or "/usr/sbin/nutcracker"
    twemproxy = site.start(Process([program, "-c", conf, "-a", "127.0.0.1", "-s", str(free_port())],
                                   site.path("twemproxy")))
    twemproxy.wait_for(lambda: is_listening(port), "to listen")
    return port


def publish(site, port, key, task, clients, count):
    report = subprocess.run(["redis-benchmark", "-p", str(port), "-c", str(clients),
                             "-n", str(count), "--csv", "-x", "LPUSH", "celery"],
                            input=task, capture_output=True, text=True, check=True).stdout
    direct = site.broker.redis.client
    assert direct.llen(key) >= count, f"tasks are missing from {key}"
    direct.flushall()
    # The first column repeats the command, quotes and all.
    [rate, *_] = next(csv.reader(report.splitlines()[-1:]))[-7:]
    return float(rate)


def compare_publishing(bench, site, ports, size, clients, count):
    task = task_of(site, size)
    keys = {name: "headroom.inbox.celery" if name == "headroom" else "celery" for name in ports}
    count = bench.size(count, count // 20)
    bench.compare(
        f"Publishing tasks of {len(task):,} bytes, {clients} at a time",
        {name: partial(publish, site, port, keys[name], task, clients, count)
         for name, port in ports.items()}, "tasks/s")


def idle_cost(bench, count):
    """Each connection has published a task, and so has its own to Redis."""
    with bench.site() as site, contextlib.ExitStack() as stack:
        site.broker.redis.client.config_set("maxclients", count + 100)
        door = site.headroom(args=DOOR_ONLY)
        task = task_of(site, TASK_BYTES).encode()
        push = b"*3\r\n$5\r\nLPUSH\r\n$6\r\ncelery\r\n$%d\r\n%s\r\n" % (len(task), task)

        def add_connection():
            link = stack.enter_context(socket.create_connection(("127.0.0.1", door.port)))
            link.sendall(push)
            assert link.recv(100).startswith(b":")
        add_connection()
        before = mebibytes(door)
        for _ in range(count):
            add_connection()
        return (mebibytes(door) - before) * 1024 / count


def run(bench):
    with bench.site() as site:
        ports = {"direct": site.broker.port, "twemproxy": start_twemproxy(site),
                 "HAProxy": start_haproxy(site).port,
                 "headroom": site.headroom(args=DOOR_ONLY).port}
        for clients, count in ((16, 100_000), (1, 30_000)):
            compare_publishing(bench, site, ports, TASK_BYTES, clients, count)
            bench.target(f"{clients} at a time, ratio to HAProxy",
                         bench.ratio("headroom", "HAProxy"), at_least=0.9)
        for factor, count in ((10, 30_000), (100, 4_000)):
            compare_publishing(bench, site, ports, TASK_BYTES * factor, 16, count)
            bench.target(f"{factor} times the size, ratio to HAProxy",
                         bench.ratio("headroom", "HAProxy"))

    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # One address has about 28,000 ports to connect from.
    most = min((limit - 200) // 2, 25_000)
    counts = sorted({min(count, most) for count in bench.size((500, 5_000, 50_000), (500,))})
    costs = bench.compare("The door's memory, with idle connections numbering",
                          {f"{count:,}": partial(idle_cost, bench, count) for count in counts},
                          "kB each")
    bench.target("kB for an idle connection", max(costs.values()), at_most=8)
