"""A person who runs `fumehood agent` on a machine of the test's own: its home, variables and network."""

import json
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager

FUMEHOOD = [sys.executable, "-P", "-m", "fumehood"]


class User:
    def __init__(self, enter_network, folder, project, env, eventually, patience):
        self.enter_network, self.project = enter_network, project
        self.home, self.bin, self.policy = folder / "home", folder / "bin", folder / "policy.json"
        self.env = {"HOME": str(self.home), "LANG": "C.UTF-8", "SHELL": "/bin/sh", **env}
        self.eventually, self.patience = eventually, patience

    def sign_in(self, login):
        self.env |= login.env
        for path, content in login.files.items():
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(content if isinstance(content, str) else json.dumps(content))

    def run(self, *command, status=0):
        done = subprocess.run(
            [*self.enter_network, *command],
            cwd=self.project,
            env=self.env,
            input="",
            capture_output=True,
            text=True,
            timeout=180 * self.patience,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def fumehood(self, *arguments):
        return self.run(*FUMEHOOD, *arguments)

    def events(self):
        """Of the last run."""
        return list(map(json.loads, self.fumehood("audit", "last").splitlines()))

    def agent_command(self, name, arguments, options=()):
        return [*FUMEHOOD, "agent", name, "--policy", str(self.policy), *options, "--", *arguments]

    def headless(self, name, *arguments, options=(), status=0):
        return self.run(*self.agent_command(name, arguments, options), status=status)

    @contextmanager
    def in_tmux(self, name, *arguments):
        screen = Screen(self)
        line = f"{shlex.join(self.agent_command(name, arguments))}; echo status=$?; exec cat"
        screen.tmux("new-session", "-d", "-x", "140", "-y", "50", line)
        try:
            yield screen
        finally:
            print(screen.text())  # shown if the test fails
            screen.tmux("kill-server")


class Screen:
    def __init__(self, user):
        self.user = user

    def tmux(self, *arguments):
        return self.user.run("tmux", "-f", "/dev/null", "-S", self.user.home.parent / "tmux", *arguments)

    def text(self):
        return self.tmux("capture-pane", "-p", "-J")

    def expect(self, words):
        def shown_or_ended():
            time.sleep(0.1)  # each look starts a process
            return (text := self.text()) and (words in text or "status=" in text) and text

        assert words in self.user.eventually(shown_or_ended, 120)

    def enter(self, line, is_taken):
        """Presses Enter again if nothing happens: one that soon follows a paste counts as part of it."""
        self.tmux("set-buffer", line, ";", "paste-buffer", "-p")
        self.expect(line)
        pressed = 0

        def press():
            nonlocal pressed
            if not (taken := is_taken()) and time.monotonic() > pressed + 1:
                self.tmux("send-keys", "Enter")
                pressed = time.monotonic()
            return taken

        self.user.eventually(press, 120)

    def exit(self):
        """Types it again if the program has dropped it, as one may while it loads."""
        typed = pressed = 0

        def has_ended():
            nonlocal typed, pressed
            time.sleep(0.2)
            text, now = self.text(), time.monotonic()
            if "/exit" not in text and now > typed + 5:
                self.tmux("set-buffer", "/exit", ";", "paste-buffer", "-p")
                typed = pressed = now
            elif "/exit" in text and now > pressed + 1:
                self.tmux("send-keys", "Enter")
                pressed = now
            return "status=" in text

        self.user.eventually(has_ended, 120)
