"""Passwords and arguments show nowhere, and names cannot forge output."""
import base64
import re

import pytest

from rig.rabbitmq import PASSWORD
from scenes import ALPHA, occupy, one_host, send_blocked, wait_listed

REDIS_PASSWORD = "0pen-sesame"
ARGUMENT = "card-4111111111111111"


def everything_shown(daemon, *results):
    """The log, and the output of every command that prints state."""
    commands = [["status"], ["tasks"], ["why"], ["check"],
                *(["why", result.id] for result in results)]
    runs = [daemon.run(*command, *form, status=None)
            for command in commands for form in ([], ["--json"])]
    return daemon.log + "".join(done.stdout + done.stderr for done in runs)


def ledger_text(state):
    read = {b"string": state.get, b"hash": state.hgetall, b"set": state.smembers,
            b"list": lambda key: state.lrange(key, 0, -1), b"stream": state.xrange,
            b"zset": lambda key: state.zrange(key, 0, -1), b"none": lambda key: None}
    return repr({key: read[state.type(key)](key) for key in state.keys("headroom:*")})


@pytest.mark.redis_options(requirepass=REDIS_PASSWORD)
def test_no_password_or_argument_is_shown_or_stored(site, journal):
    daemon = one_host(site, args=["--verbose"])
    site.send("failed", "1G", payload=ARGUMENT, ending="fail")
    running = occupy(site, payload=ARGUMENT)
    held = send_blocked(site, daemon, payload=ARGUMENT)
    site.send("delayed", "1G", payload=ARGUMENT, countdown=600)
    parked = site.client(direct=True).send("parked", payload=ARGUMENT,
                                           headers={"request_memory": "4 gigs"})
    wait_listed(daemon, parked, "parked")

    text = everything_shown(daemon, running, held, parked) + ledger_text(daemon.state)
    assert held.id in text
    # A body is in base64, where the argument has one of three alignments.
    encoded = [base64.b64encode(ARGUMENT[skip:skip + 15].encode()).decode() for skip in range(3)]
    for secret in (REDIS_PASSWORD, PASSWORD, ARGUMENT, *encoded):
        assert secret not in text


@pytest.mark.redis_options(requirepass=REDIS_PASSWORD)
def test_a_refused_password_is_not_shown(site):
    def mistyped(url):
        return re.sub(r"@", "-mistyped@", url)
    daemon = site.headroom(ALPHA, proxy={"broker": mistyped(site.broker.url)})
    daemon.wait_for(lambda: re.search("(?i)password|login|access.refused", daemon.log),
                    "to say that its login was refused")
    assert "mistyped" not in everything_shown(daemon)


def test_control_characters_in_names_are_shown_as_text(site, journal):
    forged = "\x1b[2J\x07\x9b31m\r\nFORGED"
    site.settings["rig_tasks"] = {f"task{forged}": {}}
    daemon = site.headroom(ALPHA, args=["--verbose"], proxy={"warn_after": "1s"})
    site.worker("w\x1b[2J\x07@alpha")
    site.send("unsized", task=f"task{forged}", headers={f"request_mem{forged}": 1})
    running = occupy(site, task=f"task{forged}", task_id=f"running{forged}")
    held = send_blocked(site, daemon, task=f"task{forged}", task_id=f"held{forged}")
    parked = site.client(direct=True).send("parked", headers={"request_memory": forged})
    wait_listed(daemon, parked, "parked")

    text = everything_shown(daemon, running, held, parked)
    assert "FORGED" in text
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]|\nFORGED", text)
    journal.release("first")
    journal.wait_ended("second")
    daemon.wait_idle()
