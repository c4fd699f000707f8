"""Steps that many tests share."""
import random

from rig import GIB, wait_until

ALPHA = {"alpha": "memory = 8G"}
ALPHA_AND_BETA = {"alpha": "memory = 8G", "beta": "memory = 8G"}


def one_host(site, concurrency=4, **keywords):
    """Start headroom, and one worker on a host of 8G."""
    daemon = site.headroom(ALPHA, **keywords)
    site.worker("w1@alpha", concurrency)
    daemon.wait_workers(alpha=1)
    return daemon


def keep_results(site):
    """Give later workers and clients a result backend."""
    site.settings["result_backend"] = site.broker.state_url


def listed(daemon, result):
    """What `headroom tasks` says of this task, or None."""
    tasks = daemon.json("tasks", "--limit", "1000")["tasks"]
    return next((task for task in tasks if task["id"] == result.id), None)


def wait_listed(daemon, result, state):
    def in_state():
        task = listed(daemon, result)
        return task if task and task["state"] == state else None
    return wait_until(in_state, f"{result.id} to be {state}")


def wait_length(site, count):
    """The stats call a task held while it is still on its way to its hold queue."""
    wait_until(lambda: site.client().length() == count, f"a queue length of {count}")


def wait_filed(site):
    """Before a kill that is to leave no second copy of a task: on RabbitMQ a move is not atomic."""
    if site.broker.kind == "redis":
        return
    path = f"queues/{site.broker.vhost}?disable_stats=true&enable_queue_totals=true"

    def in_sources():
        totals = {queue["name"]: queue["messages"] for queue in site.broker.node.api("GET", path)}
        return totals["headroom.inbox.celery"] + totals["celery"]
    wait_until(lambda: in_sources() == 0, "every move to be acknowledged")


def wait_warning(daemon, *words):
    def warned(stats):
        return any(all(word in warning for word in words) for warning in stats["warnings"])
    daemon.wait_stats(warned, f"a warning with {words}")


def occupy(site, label="first", memory="5G", **keywords):
    """Start a task that runs until it is released. Return its run."""
    site.send(label, memory, hold=True, **keywords)
    return site.journal.wait_started(label)


def send_blocked(site, daemon, label="second", memory="5G", **keywords):
    """Send a task that there is no room for, and see the scheduler leave it waiting."""
    result = site.send(label, memory, **keywords)
    daemon.wait_stats(lambda stats: label in site.journal.started()
                      or any(line["id"] == result.id for line in stats["waiting"]),
                      f"{label} waiting")
    assert label not in site.journal.started()
    return result


def wait_received(worker, result):
    """For a worker that has reconnected: its pool may queue the task behind a busy child."""
    worker.wait_log(f"[{result.id}] received")


def finish_in_turn(site, first="first", second="second"):
    """Release `first`. `second` must run only after it, and each only once."""
    site.journal.release(first)
    site.journal.wait_ended(first, second)
    [before], [after] = site.journal.runs(first), site.journal.runs(second)
    assert before.end <= after.start


def send_mixed(site, count, prefix="t", **keywords):
    """Send short tasks of 1G to 6G, and return their labels."""
    sizes = random.Random(count)
    labels = [f"{prefix}{number}" for number in range(count)]
    for label in labels:
        site.send(label, f"{sizes.randint(1, 6)}G", **{"seconds": 0.1, **keywords})
    return labels


def assert_ran_once_within_capacity(journal, labels):
    journal.wait_ended(*labels)
    assert sorted(label for label in journal.started() if label in labels) == sorted(labels)
    assert max(journal.peak("alpha"), journal.peak("beta")) <= 8 * GIB
