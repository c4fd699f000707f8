"""Run in a new network namespace: prints who may log in at a door, from near and from far."""
import json
import subprocess

import amqp

from amqp_client import connect
from rig import Site, free_port

REMOTE = "192.0.2.1"  # an address of this namespace's own, but not a loopback one


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", REMOTE, "dev", "lo"], check=True)
    with Site.private("rabbitmq") as site:
        node, vhost, port = site.broker.node, site.broker.vhost, free_port()
        node.api("PUT", "users/guest", {"password": "guest", "tags": ""})
        node.api("PUT", f"permissions/{vhost}/guest", {"configure": "", "write": "", "read": ""})
        door = site.headroom(args=["--only", "door"], port=port, proxy={"listen": f":{port}"})

        def outcome(url, mechanism):
            try:
                return connect(site, url, login_method=mechanism).connected
            except amqp.AccessRefused as error:
                return str(error)
        urls = {"local guest": f"amqp://guest:guest@127.0.0.1:{port}/{vhost}",
                "remote guest": f"amqp://guest:guest@{REMOTE}:{port}/{vhost}",
                "remote user": door.url.replace("127.0.0.1", REMOTE)}
        print(json.dumps({who: [outcome(url, mechanism) for mechanism in ("PLAIN", "AMQPLAIN")]
                          for who, url in urls.items()}))


if __name__ == "__main__":
    main()
