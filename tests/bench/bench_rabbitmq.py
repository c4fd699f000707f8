"""On RabbitMQ: the door beside HAProxy, and the whole path beside a direct publish and consume.

Every message is persistent, in a durable queue, and confirmed to its publisher.
"""
import subprocess
import time
from functools import partial

from haproxy import start_haproxy
from rig import Process

TASK_BYTES = 850
WORKERS = 100


def publish(bench, url, count, size=TASK_BYTES, clients=1, window=200):
    numbers = map(str, (count // clients, size, window))
    command = [bench.build / "bench/amqp_publisher", url, *numbers]
    publishers = [subprocess.Popen(command) for _ in range(clients)]
    assert [publisher.wait() for publisher in publishers] == [0] * clients


def declare(site, *queues):
    """Return a channel straight to the broker."""
    channel = site.client(direct=True).app.connection_for_write().channel()
    for queue in queues:
        channel.queue_declare(queue, durable=True, auto_delete=False)
    return channel


def door_rate(bench, channel, url, queue, count, **keywords):
    start = time.monotonic()
    publish(bench, url, count, **keywords)
    rate = count / (time.monotonic() - start)
    assert channel.queue_purge(queue) == count, f"tasks are missing from {queue}"
    return rate


def compare_doors(bench):
    with bench.site("rabbitmq") as site:
        channel = declare(site, "celery")
        peers = {"direct": (site.broker.url, "celery"),
                 "HAProxy": (site.broker.url_at(start_haproxy(site).port), "celery"),
                 "headroom": (site.headroom(args=["--only", "door"]).url, "headroom.inbox.celery")}
        for what, count, keywords in (
                ("16 clients that wait for each confirm", 16_000, {"clients": 16, "window": 1}),
                ("one client that waits for each confirm", 3_200, {"window": 1}),
                ("one client with 200 unconfirmed", 32_000, {}),
                ("the same with ten times the size", 8_000, {"size": 10 * TASK_BYTES})):
            count = bench.size(count, count // 10)
            rates = bench.compare(
                f"Publishing to RabbitMQ: {what}",
                {name: partial(door_rate, bench, channel, *peer, count, **keywords)
                 for name, peer in peers.items()}, "tasks/s")
            bench.target(f"{what}, ratio to HAProxy", rates["headroom"] / rates["HAProxy"],
                         at_least=0.9)


def path_rate(bench, count, standins):
    """With no stand-ins, the queue is consumed straight from the broker."""
    with bench.site("rabbitmq") as site:
        declare(site, "celery")
        if standins:
            daemon = site.headroom({"standins": "memory = 64G\nhostnames = standin-*"})
            daemon.wait_tasks(held=0)
        workers = site.start(Process(
            [bench.build / "bench/amqp_workers", site.url, str(standins)],
            site.path("workers")))
        if standins:
            daemon.wait_workers(**{f"standin-{number}": 1 for number in range(standins)})

        def run_until(total, count):
            publish(bench, site.url, count)
            workers.wait_for(lambda: workers.log.split()[-1:] == [str(total)], "to finish", 300)
        run_until(1000, 1000)  # headroom learns that the task is short
        start = time.monotonic()
        run_until(1000 + count, count)
        return count / (time.monotonic() - start)


def run(bench):
    compare_doors(bench)
    count = bench.size(40_000, 4_000)
    rates = bench.compare(
        f"Publish to end event on RabbitMQ, with stand-ins for {WORKERS} workers",
        {"direct publish and consume": partial(path_rate, bench, count, 0),
         "headroom": partial(path_rate, bench, count, WORKERS),
         "headroom, ten times the workers": partial(path_rate, bench, count, 10 * WORKERS)},
        "tasks/s")
    bench.target("whole path, ratio to direct",
                 rates["headroom"] / rates["direct publish and consume"], at_least=0.33)
