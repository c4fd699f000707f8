"""On RabbitMQ: the door beside HAProxy, and the whole path beside a direct publish and consume.

Every message is persistent, in a durable queue, and confirmed to its publisher.
"""
import contextlib
import time
from functools import partial

from haproxy import start_haproxy
from standins import HOSTS, TASK_BYTES, AmqpStandins, amqp_declare, amqp_publish, mebibytes

WORKERS = 100


def door_rate(bench, channel, url, queue, count, **keywords):
    start = time.monotonic()
    amqp_publish(bench, url, count, **keywords)
    rate = count / (time.monotonic() - start)
    assert channel.queue_purge(queue) == count, f"tasks are missing from {queue}"
    return rate


def compare_doors(bench):
    with bench.site("rabbitmq") as site:
        channel = amqp_declare(site, "celery")
        peers = {"direct": (site.broker.url, "celery"),
                 "HAProxy": (site.broker.url_at(start_haproxy(site).port), "celery"),
                 "headroom": (site.headroom(args=["--only", "door"]).url, "headroom.inbox.celery")}
        for what, count, keywords in (
                ("16 clients that wait for each confirm", 16_000, {"clients": 16, "window": 1}),
                ("one client that waits for each confirm", 3_200, {"window": 1}),
                ("one client with 200 unconfirmed", 32_000, {}),
                ("the same with ten times the size", 8_000, {"size": 10 * TASK_BYTES})):
            count = bench.size(count, count // 10)
            bench.compare(
                f"Publishing to RabbitMQ: {what}",
                {name: partial(door_rate, bench, channel, *peer, count, **keywords)
                 for name, peer in peers.items()}, "tasks/s")
            bench.target(f"{what}, ratio to HAProxy", bench.ratio("headroom", "HAProxy"),
                         at_least=0.9)


def idle_cost(bench, count):
    """Each connection has published a task."""
    with bench.site("rabbitmq") as site, contextlib.ExitStack() as stack:
        amqp_declare(site, "celery")
        door = site.headroom(args=["--only", "door"])
        app = site.client().app

        def add_connection():
            link = stack.enter_context(app.connection_for_write(
                transport_options={"confirm_publish": True}))
            app.send_task("rig.empty", connection=link, ignore_result=True)
        add_connection()
        before = mebibytes(door)
        for _ in range(count):
            add_connection()
        return (mebibytes(door) - before) * 1024 / count


def path_rate(bench, count, hosts):
    """With no hosts, the queue is consumed straight from the broker."""
    with bench.site("rabbitmq") as site:
        amqp_declare(site, "celery")
        if hosts:
            site.headroom(HOSTS)
        workers = AmqpStandins(bench, site, hosts)
        workers.run_tasks(1000)  # headroom learns that the task is short
        start = time.monotonic()
        workers.run_tasks(count)
        return count / (time.monotonic() - start)


def run(bench):
    compare_doors(bench)
    count = bench.size(40_000, 4_000)
    bench.compare(
        f"Publish to end event on RabbitMQ, with stand-ins for {WORKERS} workers",
        {"direct publish and consume": partial(path_rate, bench, count, 0),
         "headroom": partial(path_rate, bench, count, WORKERS),
         "headroom, ten times the workers": partial(path_rate, bench, count, 10 * WORKERS)},
        "tasks/s")
    bench.target("whole path, ratio to direct",
                 bench.ratio("headroom", "direct publish and consume"), at_least=0.33)

    counts = bench.size((500, 5_000), (500,))
    costs = bench.compare("The AMQP door's memory, with idle connections numbering",
                          {f"{count:,}": partial(idle_cost, bench, count) for count in counts},
                          "kB each")
    bench.target("kB for an idle connection", max(costs.values()), at_most=8)
