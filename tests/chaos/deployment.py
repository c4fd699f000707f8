"""What the faults fall on. Every arrow is a relay that can be cut or stalled.

    each worker ─► one of two doors ─► broker ◄─ each of two schedulers ─► ledger

Host alpha has an agent, and beta has none. The publisher uses either door.
"""
import os
from pathlib import Path

from rig import MIB, RabbitMQ
from rig.agent import Agent
from rig.brokers import with_port
from rig.programs import SCRIPTS

CAPACITY = 800 * MIB
HOSTS = {host: f"memory = {CAPACITY // MIB}M" for host in ("alpha", "beta")}
WORKERS = ["w1@alpha", "w2@alpha", "w1@beta", "w2@beta"]
DOOMED = "w3@beta"  # is killed once, and never comes back
VISIBILITY_TIMEOUT = 30

# Never rewritten, so that the file is the whole story of the run.
DURABLE = {"appendonly": "yes", "appendfsync": "always", "auto_aof_rewrite_percentage": 0,
           "aof_timestamp_enabled": "yes"}


class Deployment:
    """`processes` and `links` are by name. `paths` names all that a worker's messages pass."""

    def __init__(self, site, kind, bypass):
        self.site = site
        self.processes, self.links, self.paths = {}, {}, {}
        self.broker = self._start_broker(kind)
        self.doors = [self._start_daemon("door", number) for number in (1, 2)]
        self.schedulers = [self._start_daemon("scheduler", number) for number in (1, 2)]
        self.daemon = self.schedulers[0]
        self.processes["agent"] = site.start(Agent(site, "alpha"))
        self.workers = {name: self._start_worker(name, index % 2 + 1)
                        for index, name in enumerate([*WORKERS, DOOMED])}
        self.daemon.wait_workers(alpha=2, beta=3)
        if bypass:
            self.daemon.run("bypass", "on")

    def _start_broker(self, kind):
        site = self.site
        if kind == "redis":
            site.use_redis(**DURABLE)
        else:
            server = self.processes["rabbitmq"] = site.start(RabbitMQ(site.directory))
            site.use_rabbitmq(server.node, **DURABLE)
        self.processes["redis"] = site.broker.redis
        return site.broker

    def _through_link(self, name, url, port):
        relay = self.links[name] = self.site.relay(port)
        return with_port(url, relay.port)

    def _start_daemon(self, part, number):
        name, broker = f"{part}{number}", self.broker
        proxy = {"broker": self._through_link(f"{name}-broker", broker.url, broker.port),
                 "lost_after": "20s"}
        if broker.node:
            proxy["state"] = self._through_link(f"{name}-ledger", broker.state_url,
                                                broker.redis.port)
        self.processes[name] = self.site.headroom(HOSTS, proxy=proxy, args=["--only", part])
        return self.processes[name]

    def _start_worker(self, name, number):
        door = f"door{number}"
        link = f"{name}-door"
        self.paths[name] = {name, link, door, f"{door}-broker", self.broker.kind}
        settings = {
            "rig_mend_reconnects": True,
            "broker_url": self._through_link(link, self.broker.url, self.processes[door].port),
            "broker_transport_options": {"confirm_publish": True,
                                         "visibility_timeout": VISIBILITY_TIMEOUT},
            "imports": ["chaos_tasks"]}
        # An agent knows a worker by its command line, which a forked one lacks.
        self.processes[name] = self.site.worker(
            name, 3, args=["--without-mingle", "--without-gossip"], settings=settings, wait=False,
            fresh=name.endswith("alpha"),
            env={"PYTHONPATH": os.pathsep.join([str(SCRIPTS), str(Path(__file__).parent)])})
        return self.processes[name]
