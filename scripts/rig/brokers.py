"""What a deployment needs to know of its broker, the same for both kinds."""
from dataclasses import dataclass
from urllib.parse import urlsplit

from .rabbitmq import Node
from .redis_server import RedisServer


def with_port(url: str, port: int) -> str:
    """The same URL, through a door or a relay on loopback."""
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}127.0.0.1:{port}").geturl()


@dataclass
class Broker:
    kind: str  # "redis" or "rabbitmq"
    url: str
    redis: RedisServer  # holds the ledger; on Redis it is the broker too
    state_url: str
    node: Node | None = None

    @classmethod
    def on_redis(cls, server: RedisServer, db: int = 0) -> "Broker":
        return cls("redis", server.url(db), server, server.url(db))

    @classmethod
    def on_rabbitmq(cls, node: Node, state: RedisServer) -> "Broker":
        """In a new vhost."""
        return cls("rabbitmq", node.url(node.add_vhost()), state, state.url(), node)

    @property
    def port(self) -> int:
        return self.node.port if self.node else self.redis.port

    @property
    def vhost(self) -> str:
        return urlsplit(self.url).path[1:]

    def url_at(self, port: int) -> str:
        return with_port(self.url, port)
