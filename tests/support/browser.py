"""Headless Chromium: `load` for a local file, `Tab` to click and type. `program` is `need("chromium")`."""

import base64
import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-logging=stderr",
    "--hide-scrollbars",
]


class Document(HTMLParser):
    """The `tags`, `attributes` and `text` of a page. After `load`, `console` has the browser's log."""

    def __init__(self, html, console=()):
        super().__init__()
        self.tags, self.attributes, self.text, self.console = set(), set(), "", list(console)
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += data


def chromium(program, page, *flags):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it will not start as root otherwise
        return subprocess.run(
            [program, *FLAGS, *as_root, f"--user-data-dir={profile}", *flags, Path(page).resolve().as_uri()],
            env={"PATH": os.environ["PATH"], "HOME": profile},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=100,
            check=True,
        )


def load(program, page):
    """The page as the browser built it, after any script has run."""
    done = chromium(program, page, "--dump-dom")
    return Document(done.stdout, (line for line in done.stderr.splitlines() if ":CONSOLE" in line))


def screenshot(program, page, picture, *, size=(1100, 1400), dark=False):
    scheme = f"--blink-settings=preferredColorScheme={0 if dark else 1}"
    chromium(program, page, f"--screenshot={picture}", f"--window-size={size[0]},{size[1]}", scheme)


class Browser:
    """Speaks the DevTools protocol on descriptors 3 and 4, so no port is opened. It keeps all `events`."""

    def __init__(self, program, profile):
        self.wire, theirs = socket.socketpair()
        self.wire.settimeout(60)
        self.events, self.buffer, self.serial = [], b"", 0
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        flags = [*FLAGS, *as_root, f"--user-data-dir={profile}", "--remote-debugging-pipe", "about:blank"]
        with theirs:
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", program, *flags],
                env={"PATH": os.environ["PATH"], "HOME": str(profile)},
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.wire.close()

    def send(self, method, session=None, **params):
        self.serial += 1
        message = {"id": self.serial, "method": method, "params": params}
        self.wire.sendall(json.dumps(message | ({"sessionId": session} if session else {})).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.serial:
            self.events.append(reply)
        assert "error" not in reply, (method, reply["error"])
        return reply["result"]

    def receive(self):
        while b"\0" not in self.buffer:
            chunk = self.wire.recv(1 << 20)
            assert chunk, "Chromium has exited"
            self.buffer += chunk
        message, _, self.buffer = self.buffer.partition(b"\0")
        return json.loads(message)


class Tab:
    """Clicks and keys go through the browser's input path, as a person's do."""

    def __init__(self, browser, url, size=(1200, 1000)):
        self.browser = browser
        self.target = browser.send("Target.createTarget", url="about:blank")["targetId"]
        self.session = browser.send("Target.attachToTarget", targetId=self.target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send(
            "Emulation.setDeviceMetricsOverride",
            width=size[0],
            height=size[1],
            deviceScaleFactor=1,
            mobile=False,
        )
        self.send("Page.navigate", url=url)
        self.js("new Promise(done => document.readyState == 'complete' ? done() : onload = () => done())")

    def send(self, method, **params):
        return self.browser.send(method, self.session, **params)

    def close(self):
        self.browser.send("Target.closeTarget", targetId=self.target)

    def events(self, method):
        self.js("0")  # reads what has come
        ours = (event for event in self.browser.events if event.get("sessionId") == self.session)
        return [event["params"] for event in ours if event["method"] == method]

    def js(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply["result"].get("description")
        return reply["result"].get("value")

    def text(self, selector="body"):
        return self.js(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def centre(self, selector):
        return self.js(f"""{{
            const found = document.querySelector({json.dumps(selector)});
            found.scrollIntoView({{block: "nearest"}});
            const box = found.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2]
        }}""")

    def click(self, where):
        """`where` is a selector, or a point from `centre`."""
        x, y = self.centre(where) if isinstance(where, str) else where
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, selector, text):
        self.click(selector)
        self.send("Input.insertText", text=text)

    def screenshot(self, picture):
        Path(picture).write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))
