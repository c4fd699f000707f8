"""Ports that neither a parallel run nor an outgoing connection will take."""
import random
import socket
from collections import deque
from pathlib import Path

# A claim is an abstract socket named after the port: every process sees it, and it leaves no file.
_claims: deque[socket.socket] = deque()
_MAX_CLAIMS = 128
_random = random.SystemRandom()


def _candidates() -> list[int]:
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    every = range(10000, 65536)
    return [port for port in every if not low <= port <= high] or list(every)


_PORTS = _candidates()


def free_port() -> int:
    for port in _random.sample(_PORTS, min(len(_PORTS), 100)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0headroom-rig-port-{port}")
            with socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > _MAX_CLAIMS:
            _claims.popleft().close()
        return port
    raise OSError("found no free port")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
