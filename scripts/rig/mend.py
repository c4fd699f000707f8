"""Mends a fault of kombu's in workers whose connections a test cuts.

After a reconnect to Redis, the garbage collector closes a connection that never had a socket. kombu
takes that for a lost link and stops polling for good, with or without headroom.
"""
from typing import Any

from kombu.transport.redis import Transport


def mend_reconnects() -> None:
    register = Transport.register_with_event_loop

    def register_and_guard(transport: Any, connection: Any, loop: Any) -> None:
        register(transport, connection, loop)
        on_lost = transport.cycle._on_connection_disconnect
        transport.cycle._on_connection_disconnect = lambda link: link._sock and on_lost(link)

    Transport.register_with_event_loop = register_and_guard
