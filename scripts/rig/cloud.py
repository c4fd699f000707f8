"""The local autoscaling provider, set up to start the rig's workers."""
import json
import subprocess
import sys
from pathlib import Path

from .headroom import Headroom
from .process import environment
from .site import Site

PROVIDER = Path(__file__).resolve().parents[1] / "providers" / "local"


class Cloud:
    """headroom runs `provider`, which notes each call, and runs the shell text of before()."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.directory = site.path("cloud", "")
        self.directory.mkdir()
        (self.directory / "calls").touch()
        self.before("")
        self.provider = self._script("provider", f'echo "$*" >>"{self.directory}/calls"\n'
                                     f'. "{self.directory}/before"\nexec "{PROVIDER}" "$@"')
        self.env = {"HEADROOM_LOCAL_DIR": str(self.directory),
                    "HEADROOM_LOCAL_CELERY": str(self.directory / "celery")}

    def _script(self, name: str, body: str) -> Path:
        path = self.directory / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def before(self, shell_text: str) -> None:
        (self.directory / "before").write_text(shell_text + "\n")

    def headroom(self, settings: str, hosts: dict[str, str] | None = None) -> Headroom:
        """Start the daemon. `settings` follow the provider in [autoscale]."""
        daemon = self._site.headroom(hosts, conf=f"[autoscale]\nprovider = {self.provider}\n"
                                     + settings, env=self.env, start=False)
        celery = {"broker_url": daemon.url, "rig_directory": str(self._site.directory)}
        (self.directory / "settings.json").write_text(json.dumps(celery))
        self._script("celery", f'export RIG_SETTINGS="$(cat "{self.directory}/settings.json")"\n'
                     f'RIG_HOST=$HEADROOM_LOCAL_HOST exec "{sys.executable}" -m celery '
                     '-A rig.app "$@"')
        self._site.own(self)
        daemon.start()
        return daemon

    def run(self, *words: str) -> str:
        return subprocess.run([PROVIDER, *words], env=environment(self.env), check=True,
                              capture_output=True, text=True).stdout

    def machines(self) -> list[str]:
        return sorted(self.run("list").split())

    def calls(self) -> list[str]:
        """Those that change something."""
        lines = (self.directory / "calls").read_text().splitlines()
        return [line for line in lines if line != "list"]

    def close(self) -> None:
        self.before("exit 1")
        for name in self.machines():
            self.run("down", name)
