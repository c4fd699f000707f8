"""A private RabbitMQ. It takes seconds to start, so its users share it and take a vhost each."""
import base64
import contextlib
import http.client
import json
import os
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

from . import programs
from .ports import free_port, is_listening
from .process import Process, environment

USER = "rig"
PASSWORD = "rig-Passw0rd"

# Without this, idle schedulers spin and take the processor from what is being tested.
ERLANG_FLAGS = "+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none"


@dataclass(frozen=True)
class Node:
    """A running RabbitMQ, perhaps another process's."""
    port: int
    http_port: int

    @classmethod
    def kept(cls) -> "Node | None":
        """The one that keep_rabbitmq.py has announced, if any."""
        ports = os.environ.get("RIG_RABBITMQ")
        return cls(*map(int, ports.split(","))) if ports else None

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Call the management API, as in api("PUT", "users/ann", {...})."""
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
        link = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=60)
        try:
            link.request(method, f"/api/{path}", None if body is None else json.dumps(body),
                         headers)
            reply = link.getresponse()
            text = reply.read()
        finally:
            link.close()
        if reply.status >= 300:
            raise OSError(f"RabbitMQ answered {method} {path} with {reply.status} {text!r}")
        return json.loads(text) if text else None

    def add_vhost(self) -> str:
        vhost = f"v{uuid.uuid4().hex[:12]}"
        self.api("PUT", f"vhosts/{vhost}", {})
        self.api("PUT", f"permissions/{vhost}/{USER}",
                 {"configure": ".*", "write": ".*", "read": ".*"})
        return vhost

    def delete_vhost(self, vhost: str) -> None:
        self.api("DELETE", f"vhosts/{vhost}")

    def url(self, vhost: str) -> str:
        return f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{vhost}"


class RabbitMQ(Process):
    """`conf` is added to rabbitmq.conf and `advanced` is advanced.config.

    A node that is to form a cluster with another names it as `beside`.
    """

    def __init__(self, directory: Path, conf: str = "", advanced: str = "[].",
                 env: Mapping[str, str] | None = None, beside: "RabbitMQ | None" = None) -> None:
        self.node = Node(free_port(), free_port())
        self.name = f"rig{self.node.port}@localhost"
        self.home = directory / f"rabbitmq-{self.node.port}"
        self._cookie: str = beside._cookie if beside else uuid.uuid4().hex
        self._write_files(conf, advanced)
        # A conda environment keeps its own Erlang in a bin/ above the launcher.
        server = programs.rabbitmq_server()
        erlang = [str(up / "bin") for up in server.parents if (up / "bin/erl").exists()]
        self._owns_epmd = beside is None
        self.epmd: Process = beside.epmd if beside else Process(
            ["epmd"], directory / f"epmd-{self.node.port}.log",
            {"PATH": os.pathsep.join([*erlang[:1], os.environ["PATH"]]),
             "ERL_EPMD_ADDRESS": "127.0.0.1", "ERL_EPMD_PORT": str(free_port())})
        super().__init__([server], directory / f"rabbitmq-{self.node.port}.log",
                         {**self._environment(), **(env or {})})

    def _write_files(self, conf: str, advanced: str) -> None:
        self.home.mkdir()
        (self.home / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = 127.0.0.1:{self.node.port}\n"
            f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {self.node.http_port}\n"
            f"default_user = {USER}\ndefault_pass = {PASSWORD}\n"
            f"log.console = true\nlog.console.level = warning\nlog.file = false\n{conf}\n")
        (self.home / "advanced.config").write_text(advanced + "\n")
        (self.home / "plugins").write_text("[rabbitmq_management].\n")
        (self.home / "env.conf").touch()
        cookie = self.home / ".erlang.cookie"
        cookie.touch(0o600)
        cookie.write_text(self._cookie)

    def _environment(self) -> dict[str, str]:
        return {
            **self.epmd.env,
            "HOME": str(self.home),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.home / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.home / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(self.home / "env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.home / "data"),
            "RABBITMQ_LOG_BASE": str(self.home / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS":
                ERLANG_FLAGS + " -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }

    def launch(self) -> None:
        if not self.epmd.alive:
            self.epmd.start()
            self.epmd.wait_for(lambda: is_listening(int(self.env["ERL_EPMD_PORT"])), "to listen")
        super().launch()

    def ready(self) -> bool:
        return is_listening(self.node.port) and is_listening(self.node.http_port)

    def ctl(self, *words: str) -> str:
        """Run rabbitmqctl. It costs a second, so prefer node.api()."""
        program = Path(self.argv[0]).with_name("rabbitmqctl")
        return subprocess.run([str(program), "-n", self.name, *words], env=environment(self.env),
                              check=True, capture_output=True, text=True, timeout=120).stdout

    def close(self) -> None:
        super().close()
        if self._owns_epmd:
            self.epmd.close()


@contextlib.contextmanager
def private_node() -> Iterator[Node]:
    """Run a RabbitMQ in a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="headroom-") as directory:
        with contextlib.closing(RabbitMQ(Path(directory))) as server:
            server.start()
            yield server.node
