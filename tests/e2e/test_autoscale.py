"""The autoscaler, with real workers that the local provider starts."""
import os

import pytest
from rig import GIB, wait_until
from rig.cloud import Cloud
from scenes import wait_warning

QUICK = "interval = 1s\nwait = 0\nstabilise = 0\n"
TEMPLATES = """
[template small]
memory = 8G
slots = 1
[template large]
memory = 32G
slots = 2
"""


@pytest.fixture
def cloud(site):
    return Cloud(site)


def wait_decision(daemon, words):
    daemon.wait_stats(lambda stats: any(words in decision["text"]
                                        for decision in stats["autoscale"]["decisions"]), words)


def wait_outlook(daemon, words):
    daemon.wait_stats(lambda stats: words in stats["autoscale"]["outlook"], words)


def test_hosts_come_from_zero_and_only_idle_ones_go(site, journal, cloud):
    daemon = cloud.headroom(QUICK + "idle = 1s\n" + TEMPLATES)
    site.send("hopeless", "100G")
    site.send("long", "30G", hold=True)
    assert journal.wait_started("long").host == "large-1"
    site.send("short", "5G")
    assert journal.wait_ended("short").host == "small-1"

    wait_until(lambda: cloud.machines() == ["large-1"], "small-1 to go")
    wait_decision(daemon, "removing small-1")
    assert "removing small-1" in daemon.run("status").stdout
    assert journal.running() == ["long"]

    journal.release("long")
    daemon.wait_stats(lambda stats: not stats["autoscale"]["machines"], "no machine")
    assert cloud.calls() == ["up large-1 large", "up small-1 small", "down small-1", "down large-1"]
    assert cloud.machines() == []
    assert journal.peak("large-1") == 30 * GIB


@pytest.mark.only("redis")
def test_a_crash_during_up_buys_nothing_twice_and_reuses_no_name(site, journal, cloud):
    cloud.before(f'while [ "$1" = up ] && [ ! -e "{cloud.directory}/go" ] && '
                 f'[ -d "{cloud.directory}" ]; do sleep 0.1; done')
    daemon = cloud.headroom(QUICK + "idle = 1s\n" + TEMPLATES)
    try:
        site.send("first", "5G")
        wait_until(cloud.calls, "the provider to be run")
        daemon.kill()
        daemon.start()
        daemon.wait_stats(lambda stats: stats["autoscale"]["machines"]["small-1"]["state"]
                          == "unsure" and "have room" in stats["autoscale"]["outlook"])
    finally:
        (cloud.directory / "go").touch()
    assert journal.wait_ended("first").host == "small-1"
    daemon.wait_stats(lambda stats: not stats["autoscale"]["machines"], "no machine")

    cloud.before("exit 0")
    site.send("second", "5G")
    wait_until(lambda: len(cloud.calls()) == 3, "another order")
    assert cloud.calls() == ["up small-1 small", "down small-1", "up small-2 small"]


@pytest.mark.only("redis")
def test_a_provider_that_fails_hangs_or_starts_a_dud_is_survived(site, cloud):
    cloud.before('[ "$1" = list ] || { echo "over quota" >&2; exit 3; }')
    daemon = cloud.headroom(QUICK + "provider_timeout = 2s\nboot_timeout = 3s\nmax_hosts = 1\n"
                            + TEMPLATES)
    site.send("task", "5G")
    daemon.wait_log("up small-1 small` exited with status 3: over quota")
    cloud.before(f'[ "$1" = list ] || {{ sleep 60 & echo $! >"{cloud.directory}/child"; wait; }}')
    wait_warning(daemon, "was killed after provider_timeout")
    child = (cloud.directory / "child").read_text().strip()
    cloud.before('echo small-90; exit 0')
    wait_until(lambda: not os.path.exists(f"/proc/{child}/cwd"), "the provider's child to end")

    wait_decision(daemon, "no worker appeared within 3s")
    wait_until(lambda: any(call.startswith("down") for call in cloud.calls()), "a removal")
    assert "down small-90" not in cloud.calls()


@pytest.mark.only("redis")
def test_a_dry_run_only_says_what_it_would_do(site, cloud):
    daemon = cloud.headroom("interval = 1s\nwait = 0\ndry_run = yes\n" + TEMPLATES)
    site.send("task", "20G")
    wait_decision(daemon, "would start a host of template large (dry run): 1 task waits")
    wait_outlook(daemon, "the last change is not yet 3m old")
    assert (cloud.directory / "calls").read_text() == ""
