"""A private Redis or Valkey."""
from pathlib import Path
from typing import Any

import redis

from . import programs
from .ports import free_port, is_listening
from .process import Process


class RedisServer(Process):
    """`options` are redis.conf's, with "_" for "-". `client` is connected to database 0."""

    def __init__(self, directory: Path, **options: str | int) -> None:
        self.port = free_port()
        self.password = options.get("requirepass")
        data = directory / f"redis-{self.port}"
        data.mkdir()
        settings = {"port": self.port, "bind": "127.0.0.1", "save": '""', "dir": f'"{data}"',
                    **options}
        conf = data / "redis.conf"
        conf.write_text("".join(f"{name.replace('_', '-')} {value}\n"
                                for name, value in settings.items()))
        super().__init__([programs.redis_server(), conf], directory / f"redis-{self.port}.log")
        self.client = self.connect()

    def connect(self, db: int = 0) -> Any:
        return redis.Redis("127.0.0.1", self.port, db, password=self.password, socket_timeout=30)

    def url(self, db: int = 0) -> str:
        login = f":{self.password}@" if self.password else ""
        return f"redis://{login}127.0.0.1:{self.port}/{db}"

    def ready(self) -> bool:
        try:
            return is_listening(self.port) and bool(self.client.ping())
        except redis.ConnectionError:
            return False

    def close(self) -> None:
        self.client.connection_pool.disconnect()
        super().close()
