"""What a backlog costs: a million held tasks of 5,000 sizes, and a tenth of that."""
import contextlib
import statistics
import time
from functools import partial

from standins import HOSTS, AmqpStandins, Standins, amqp_declare, mebibytes

SIZES = 5000
SMALLEST = 2048  # mebibytes, which is more than the reservation leaves
MEMORY, START, RESTART = "MiB, at the peak", "ms for a task that fits", "s, restart to admission"


@contextlib.contextmanager
def redis_fleet(bench, site):
    """Yield the stand-ins, and a function that waits for a task's events."""
    workers = Standins(bench, site, 1)
    with contextlib.closing(site.broker.redis.client.pubsub()) as events:
        events.subscribe("/0.celeryev/task.multi")
        events.get_message(timeout=60)
        yield workers, partial(events.get_message, timeout=60)


@contextlib.contextmanager
def amqp_fleet(bench, site):
    channel = amqp_declare(site, "celery", "watcher")
    workers = AmqpStandins(bench, site, 1)
    bodies = []
    channel.queue_bind("watcher", "celeryev", "task.multi")
    channel.basic_consume("watcher", no_ack=True, callback=lambda event: bodies.append(event.body))

    def await_events():
        bodies.clear()
        while not any(b"task-succeeded" in body for body in bodies):
            channel.connection.drain_events(timeout=60)
        return True
    yield workers, await_events


def seconds_to_run(site, await_events, start):
    """From `start` until a small task, published now, has run."""
    site.send("fits", "1M")
    assert await_events(), "the task that fits did not run"
    return time.monotonic() - start


def measure(site, await_events, scheduler):
    starts = [seconds_to_run(site, await_events, time.monotonic()) for _ in range(21)]
    memory = mebibytes(scheduler, "VmHWM")
    scheduler.kill()
    start = time.monotonic()
    scheduler.start()
    return {MEMORY: memory, START: statistics.median(starts) * 1000,
            RESTART: seconds_to_run(site, await_events, start)}


def fill(bench, kind, site, fleet):
    # Else the oldest task would claim the only host.
    options = {"proxy": {"claim_after": "24h"}}
    door = site.headroom(HOSTS, args=["--only", "door"], **options)
    scheduler = site.headroom(HOSTS, args=["--only", "scheduler"], **options)
    with fleet(bench, site) as (workers, await_events):
        door.run("reserve", "most", "--host", "standin-0", "--memory", "63G")
        most, held = bench.size(1_000_000, 50_000), 0
        for count in (most // 10, most):
            workers.publish(count - held, SMALLEST, SIZES)
            held = count
            door.wait_stats(lambda stats: stats["tasks"]["held"] == held, "all held", 600)
            found = bench.measure(f"{count:,} held tasks of {SIZES:,} sizes, on {kind}",
                                  partial(measure, site, await_events, scheduler))
            door.wait_tasks(held=held)
    bench.target(f"{kind}: MiB, door and scheduler together",
                 found[MEMORY] + mebibytes(door, "VmHWM"), at_most=32)
    bench.target(f"{kind}: {START}", found[START], at_most=50)
    bench.target(f"{kind}: {RESTART}", found[RESTART], at_most=3)


def run(bench):
    for kind, fleet in (("redis", redis_fleet), ("rabbitmq", amqp_fleet)):
        with bench.site(kind) as site:
            fill(bench, kind, site, fleet)
