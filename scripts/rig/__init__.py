"""Private brokers, real Celery workers and headroom, for the demo, the tests and the benchmarks.

    with Site.private("redis") as site:
        site.headroom(hosts={"alpha": "memory = 8G"})
        site.worker("w1@alpha", concurrency=2)
        site.send("first", memory="5G", seconds=1)
        site.send("second", memory="5G")
        site.journal.wait_ended("first", "second")
        assert site.journal.peak("alpha") == 5 * GIB

Everything listens on loopback. Celery is that of the running Python; programs.py says how to choose
the other programs.
"""
from .brokers import Broker
from .client import Client
from .headroom import Headroom
from .journal import Journal, Run
from .ports import free_port
from .process import Process
from .rabbitmq import RabbitMQ
from .redis_server import RedisServer
from .relay import Relay
from .site import Site
from .sizes import GIB, MIB
from .wait import holds_for, wait_until
from .worker import Worker

__all__ = [
    "Broker", "Client", "GIB", "Headroom", "Journal", "MIB", "Process", "RabbitMQ", "RedisServer",
    "Relay", "Run", "Site", "Worker", "free_port", "holds_for", "wait_until",
]
