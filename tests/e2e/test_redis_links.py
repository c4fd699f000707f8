"""headroom's own links to Redis: they stay up when they can, and say why when they cannot."""
import pytest

from rig import free_port, holds_for, wait_until

pytestmark = pytest.mark.only("redis")


def own_links(server):
    return {link["id"] for link in server.client.client_list() if link["name"] == "headroom"}


def behind_relay(site, **keywords):
    relay = site.relay(site.broker.port, **keywords)
    daemon = site.headroom(proxy={"broker": site.broker.url_at(relay.port)})
    daemon.wait_idle()
    return relay, daemon


def test_links_outlive_a_middlebox_that_cuts_idle_ones(site):
    relay, _ = behind_relay(site, idle_timeout=4)
    holds_for(6, lambda: not relay.cut_for_idling, "no link is cut")


def test_a_stalled_link_is_given_up_and_replaced(site):
    relay, daemon = behind_relay(site)
    before = relay.accepted
    relay.stall()
    daemon.wait_log("has not answered")
    wait_until(lambda: relay.accepted > before, "a new link")
    relay.restore()
    daemon.wait_idle()


def test_a_pause_of_headroom_is_not_held_against_redis(site):
    daemon = site.headroom(args=["--only", "door"])
    links = wait_until(lambda: own_links(site.broker.redis))
    daemon.pause()
    holds_for(6, lambda: links <= own_links(site.broker.redis), "the links are open")
    daemon.resume()
    holds_for(1, lambda: links <= own_links(site.broker.redis), "the links are open")


@pytest.mark.redis_options(requirepass="secret")
def test_each_way_of_failing_to_log_in_is_named(site):
    address = f"127.0.0.1:{site.broker.port}"
    replica = site.redis(replicaof=f"127.0.0.1 {free_port()}")
    for url, expected in {
        f"redis://{address}": "needs a password",
        f"redis://:mistaken@{address}": "refuses the login",
        f"redis://:secret@{address}/99": "out of range",
        replica.url(): "is a replica",
        f"redis://127.0.0.1:{free_port()}": "Connection refused",
    }.items():
        failure = site.headroom(proxy={"broker": url}, start=False).run("status", status=1).stderr
        assert expected in failure and "mistaken" not in failure and "secret" not in failure
