"""A real cluster of three nodes, each of which is killed in turn.

`make test-cluster` runs this, on a Celery that can read quorum queues.
"""
import amqp
import pytest
from kombu.exceptions import OperationalError

from rig import GIB, RabbitMQ, wait_until
from scenes import ALPHA, occupy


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


def is_whole(node, vhost):
    return all(queue.get("state") == "running" and len(queue["online"]) == 3
               for queue in node.api("GET", f"queues/{vhost}") if queue["type"] == "quorum")


def send_until_confirmed(client, label, **keywords):
    def confirmed():
        try:
            return client.send(label, "5G", **keywords)
        except (OperationalError, OSError, amqp.AMQPError, amqp.exceptions.MessageNacked):
            return None
    wait_until(confirmed, f"the broker to confirm {label}")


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

    labels = []
    for turn, victim in enumerate(servers):
        occupy(site, f"blocker{turn}")
        before = [f"before{turn}-{number}" for number in range(10)]
        for number, label in enumerate(before):
            send_until_confirmed(client, label, countdown=number % 2 * 5 or None)
        victim.kill()
        during = [f"during{turn}-{number}" for number in range(5)]
        for label in during:
            send_until_confirmed(client, label)

        # The two that are left do all the work.
        journal.release(f"blocker{turn}")
        labels += before + during
        journal.wait_ended(*labels, timeout=180)
        daemon.wait_idle()
        victim.start()
        wait_until(lambda: is_whole(victim.node, vhost), "every queue to have three members", 120)

    assert journal.peak("alpha") == 5 * GIB
    ours = [queue for queue in servers[0].node.api("GET", f"queues/{vhost}?disable_stats=true")
            if queue["name"].split(".")[1:2] in (["inbox"], ["hold"], ["delay"], ["host"])]
    assert ours and {queue["type"] for queue in ours} == {"quorum"}
