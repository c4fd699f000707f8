"""Headless Chromium, driven over its DevTools pipe. $CHROMIUM names another program."""
import base64
import json
import os
import select
import shutil

from rig import Process, wait_until
from rig.wait import PATIENCE

PROGRAM = shutil.which(os.environ.get("CHROMIUM", "chromium"))
FLAGS = ["--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-quic",
         "--no-first-run", "--disable-background-networking", "--disable-component-update",
         "--disable-sync", "--disable-dev-shm-usage", "--hide-scrollbars",
         "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


class Browser(Process):
    def __init__(self, directory):
        directory.mkdir()
        pipes = [directory / "commands", directory / "replies"]
        for pipe in pipes:
            os.mkfifo(pipe)
        self._commands, self._replies = (os.open(pipe, os.O_RDWR) for pipe in pipes)
        self._unread = b""
        self._calls = 0
        self._session = {}
        self.events = []
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        super().__init__(["sh", "-c", 'exec 3<"$1" 4>"$2"; shift 2; exec "$@"', "sh", *pipes,
                          PROGRAM, *FLAGS, *as_root, f"--user-data-dir={directory}/profile"],
                         directory.with_suffix(".log"))

    def close(self):
        super().close()
        os.close(self._commands)
        os.close(self._replies)

    def _receive(self):
        while b"\0" not in self._unread:
            self.wait_for(lambda: select.select([self._replies], [], [], 0.5)[0], "to answer",
                          2 * PATIENCE)
            self._unread += os.read(self._replies, 1 << 20)
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def start(self):
        super().start()
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")

    def visit(self, url):
        self.call("Page.navigate", url=url)

    def be(self, width, height=900, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height,
                  deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia",
                  features=[{"name": "prefers-color-scheme", "value": scheme}])

    def evaluate(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        """`expression` of each visible element `e` that `selector` matches."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})]"
                             f".filter(e => e.checkVisibility()).map(e => {expression})")

    def wait_text(self, selector, text):
        wait_until(lambda: text in " ".join(self.each(selector)), f"{text!r} in {selector}")

    def type(self, selector, text):
        self.each(selector, "e.select() || e.focus()")
        self.call("Input.insertText", text=text)

    def click(self, selector):
        assert self.each(selector, "e.click()"), f"no {selector} to click"

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
