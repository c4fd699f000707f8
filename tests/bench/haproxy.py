"""HAProxy in TCP mode: what a proxy costs that reads nothing."""
import shutil

from rig import Process, free_port
from rig.ports import is_listening


def start_haproxy(site, connections=400):
    """Put it in front of the site's broker. The process has a `port`."""
    port = free_port()
    conf = site.path("haproxy", ".cfg")
    conf.write_text(f"""
global
    nbthread 1
    maxconn {connections}
listen broker
    mode tcp
    bind 127.0.0.1:{port}
    timeout connect 5s
    timeout client 1h
    timeout server 1h
    server broker 127.0.0.1:{site.broker.port}
""")
    program = shutil.which("haproxy") or "/usr/sbin/haproxy"
    haproxy = site.start(Process([program, "-db", "-f", conf], site.path("haproxy")))
    haproxy.wait_for(lambda: is_listening(port), "to listen")
    haproxy.port = port
    return haproxy
