"""Speaking to Redis, or to its door, byte by byte."""
import json
import socket

DOOR_ONLY = ["--only", "door"]
INBOX = "headroom.inbox.celery"


def command(*words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words)


def commands(text):
    """Commands separated by ";", and words by spaces."""
    return b"".join(command(*line.split()) for line in text.split(";"))


def envelope(task_id="a", padding=0, **headers):
    """A task as Celery publishes it, with `padding` more bytes of body."""
    return json.dumps({
        "body": "W1tdLCB7fSwge31d" + "ICAg" * (padding // 4),
        "content-encoding": "utf-8", "content-type": "application/json",
        "headers": {"lang": "py", "task": "rig.work", "id": task_id, "retries": 0, **headers},
        "properties": {"delivery_tag": task_id, "body_encoding": "base64", "priority": 0,
                       "delivery_info": {"exchange": "", "routing_key": "celery"}},
    }, separators=(",", ":"))


def connect(port, host="127.0.0.1"):
    return socket.create_connection((host, port), timeout=60)


def read_all(link):
    return b"".join(iter(lambda: link.recv(1 << 16), b""))


def read_line(link):
    line = b""
    while not line.endswith(b"\n") and (byte := link.recv(1)):
        line += byte
    return line


def ask(link, *words):
    """For replies of one line."""
    link.sendall(command(*words))
    return read_line(link)


def converse(port, data, host="127.0.0.1"):
    """Send all of `data` at once, and return what comes back until the other side hangs up."""
    with connect(port, host) as link:
        link.sendall(data + command("QUIT"))
        return read_all(link)
