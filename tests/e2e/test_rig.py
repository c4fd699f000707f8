"""The rig's evidence can convict: without headroom, the journal shows the overcommit."""
from rig import GIB


def test_stock_celery_overcommits(site, journal):
    worker = site.worker("w1@alpha", concurrency=2)
    site.send("a", "5G", hold=True)
    site.send("b", "6G", hold=True)
    assert journal.wait_started("a", "b").headers == {"request_memory": "6G"}
    journal.release("a")
    journal.wait_ended("a")
    site.send("c", "1G")
    journal.wait_ended("c")
    assert journal.peak("alpha") == 11 * GIB

    worker.kill()
    assert journal.running() == []
