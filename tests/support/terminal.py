"""A person at the master side of a terminal."""

import os
import re
import select
import time


class Terminal:
    def __init__(self, master):
        self.master = master
        self.unread = ""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 20
        while not (match := re.search(pattern, self.unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.unread!r}"
            if select.select([self.master], [], [], 0.1)[0]:
                self.unread += os.read(self.master, 65536).decode(errors="replace")
        self.unread = self.unread[match.end() :]
        return match

    def read_until(self, text):
        """What was shown before this literal text."""
        match = self.expect(re.escape(text))
        return match.string[: match.start()]
