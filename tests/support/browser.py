"""Opens a local file in headless Chromium. `program` is `need("chromium")`."""

import os
import subprocess
import tempfile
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
