"""A real cluster of three nodes, each of which is killed in turn.

`make test-cluster` runs this, on a Celery that can read quorum queues.
"""
import contextlib

import amqp
import pytest
from kombu.exceptions import OperationalError

from rig import GIB, RabbitMQ, wait_until
from scenes import ALPHA, occupy

# Checked out means unacknowledged; discarded, a dead letter that is yet to be passed on.
CENSUS = """
[io:format("~s: led by ~p, members ~w, ~w~n", [
    element(4, amqqueue:get_name(Q)), element(2, amqqueue:get_pid(Q)),
    maps:get(nodes, amqqueue:get_type_state(Q)),
    case catch ra:local_query(amqqueue:get_pid(Q), fun rabbit_fifo:overview/1, 1000) of
        {ok, {_, Counts}, _} -> maps:with([num_ready_messages, num_checked_out, num_discarded,
                                           num_discard_checked_out], Counts);
        _ -> no_answer
    end])
 || Q <- lists:sort(rabbit_amqqueue:list()), amqqueue:get_type(Q) == rabbit_quorum_queue], ok.
"""


def start_cluster(site):
    first = site.own(RabbitMQ(site.directory))
    others = [site.own(RabbitMQ(site.directory, beside=first)) for _ in range(2)]
    for server in [first, *others]:
        server.launch()
    first.wait_ready()
    for server in others:
        server.wait_ready()
        for words in (["stop_app"], ["join_cluster", first.name], ["start_app"]):
            server.ctl(*words)
        server.wait_ready()
    return [first, *others]


def queue_names(node, vhost):
    return {queue["name"] for queue in node.api("GET", f"queues/{vhost}?disable_stats=true")}


def is_whole(node, vhost):
    return all(queue.get("state") == "running" and len(queue["online"]) == 3
               for queue in node.api("GET", f"queues/{vhost}") if queue["type"] == "quorum")


@contextlib.contextmanager
def census_on_failure(servers):
    try:
        yield
    except (TimeoutError, AssertionError):
        print(next(server for server in servers if server.alive).ctl("eval", CENSUS))
        raise


def send_until_confirmed(client, label, **keywords):
    def confirmed():
        try:
            return client.send(label, "5G", **keywords)
        except (OperationalError, OSError, amqp.AMQPError, amqp.exceptions.MessageNacked):
            return None
    wait_until(confirmed, f"the broker to confirm {label}")


def work_through_a_crash(site, client, victim, turn):
    occupy(site, f"blocker{turn}")
    before = [f"before{turn}-{number}" for number in range(10)]
    for number, label in enumerate(before):
        send_until_confirmed(client, label, countdown=number % 2 * 5 or None)
    victim.kill()
    during = [f"during{turn}-{number}" for number in range(5)]
    for label in during:
        send_until_confirmed(client, label)

    # The two that are left do all the work.
    site.journal.release(f"blocker{turn}")
    site.journal.wait_ended(*before, *during, timeout=180)


@pytest.mark.timeout(900)
def test_held_and_delayed_tasks_outlive_every_node(bare_site, journal):
    site = bare_site
    servers = start_cluster(site)
    vhost = site.use_rabbitmq(servers[0].node).vhost
    site.settings.update(
        task_queues=[{"name": "celery", "queue_arguments": {"x-queue-type": "quorum"}}],
        broker_transport_options={"confirm_publish": True})
    daemon = site.headroom(ALPHA, proxy={"broker": ";".join(s.node.url(vhost) for s in servers)})
    site.worker()
    daemon.wait_workers(alpha=1)
    client = site.client()

    with census_on_failure(servers):
        # RabbitMQ can break a queue that is declared as a node dies. A hold queue needs a task.
        occupy(site, "opener")
        send_until_confirmed(client, "first")
        needed = {"headroom.hold.0.celery", *(f"headroom.delay.celery.{n}" for n in range(16))}
        wait_until(lambda: needed <= queue_names(servers[0].node, vhost), "our queues to exist")
        journal.release("opener")
        journal.wait_ended("first")

        for turn, victim in enumerate(servers):
            work_through_a_crash(site, client, victim, turn)
            daemon.wait_idle()
            victim.start()
            wait_until(lambda: is_whole(victim.node, vhost), "every queue's three members", 120)

    assert journal.peak("alpha") == 5 * GIB
    ours = [queue for queue in servers[0].node.api("GET", f"queues/{vhost}?disable_stats=true")
            if queue["name"].split(".")[1:2] in (["inbox"], ["hold"], ["delay"], ["host"])]
    assert ours and {queue["type"] for queue in ours} == {"quorum"}
