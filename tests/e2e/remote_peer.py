"""Run in a new network namespace: prints what local and remote clients of a door are answered."""
import json
import subprocess

from resp import DOOR_ONLY, commands, converse
from rig import Site, free_port

# Given to this namespace's own interface, where it is reached from itself and not from 127.0.0.1.
REMOTE = "192.0.2.1"


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", REMOTE, "dev", "lo"], check=True)
    with Site.private("redis") as site:
        port = free_port()
        door = site.headroom(args=DOOR_ONLY, port=port, proxy={"listen": f":{port}"})
        direct = site.broker.redis.client

        def answer(host, text):
            return converse(port, commands(text), host).decode()
        found = {"local": answer("127.0.0.1", "SET local 1"),
                 "remote": answer(REMOTE, "SET remote 1"),
                 "remote monitor": answer(REMOTE, "MONITOR"),
                 "written": direct.exists("remote")}
        direct.config_set("requirepass", "secret")
        found["remote with login"] = answer(REMOTE, "GET local; AUTH secret; GET local")
        print(json.dumps({**found, "log": door.log}))


if __name__ == "__main__":
    main()
