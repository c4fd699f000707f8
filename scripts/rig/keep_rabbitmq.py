"""`python3 -m rig.keep_rabbitmq` keeps a RabbitMQ up for an hour, to spare test runs its start."""
import contextlib
import time

from .rabbitmq import private_node


def main() -> None:
    with contextlib.suppress(KeyboardInterrupt), private_node() as node:
        print(f"export RIG_RABBITMQ={node.port},{node.http_port}", flush=True)
        time.sleep(3600)


if __name__ == "__main__":
    main()
