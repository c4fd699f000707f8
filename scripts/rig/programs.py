"""Where the programs are. HEADROOM, REDIS_SERVER and RABBITMQ_SERVER name others."""
import os
import shutil
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
ROOT = SCRIPTS.parent


def _find(variable: str, default: str, remedy: str) -> Path:
    wanted = os.environ.get(variable) or default
    found = shutil.which(wanted)
    if not found:
        raise FileNotFoundError(f"{wanted} is missing: run {remedy}, or set {variable}")
    return Path(found).absolute()


def headroom() -> Path:
    return _find("HEADROOM", str(ROOT / "build/headroom"), "make")


def redis_server() -> Path:
    return _find("REDIS_SERVER", "redis-server", "scripts/setup")


def rabbitmq_server() -> Path:
    # Not the one on PATH, which switches to the system service's user and directories.
    return _find("RABBITMQ_SERVER", "/usr/lib/rabbitmq/bin/rabbitmq-server", "scripts/setup")
