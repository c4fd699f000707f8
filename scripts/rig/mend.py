"""Mends faults of older Celery workers that hang them, with or without headroom."""
from typing import Any

import celery.apps.worker
from kombu.transport.redis import Transport


def mend_shutdowns() -> None:
    """Celery 5.2 raises from its signal handler, and a busy worker can swallow that and go on.

    If it believes that it has threads it sets a flag instead, as 5.6 always does.
    """
    celery.apps.worker.active_thread_count = lambda: 2


def mend_reconnects() -> None:
    """For workers whose connections a test cuts.

    After a reconnect to Redis, the garbage collector closes a connection that never had a socket.
    kombu takes that for a lost link and stops polling for good.
    """
    register = Transport.register_with_event_loop

    def register_and_guard(transport: Any, connection: Any, loop: Any) -> None:
        register(transport, connection, loop)
        on_lost = transport.cycle._on_connection_disconnect
        transport.cycle._on_connection_disconnect = lambda link: link._sock and on_lost(link)

    Transport.register_with_event_loop = register_and_guard
