"""Runs a command in tmux, types at it, and reads the screen as a person would see it."""

import re
import shlex
import subprocess
import time
from pathlib import Path

STILL_SECONDS = 0.3  # a screen that has not changed for this long is taken as drawn
POLL_SECONDS = 0.05
WAIT_SECONDS = 45  # for one screen
BACKGROUND = re.compile(r"\x1b\[(?:[\d;]*;)?(?:[47]|4[0-8]|10[0-7])[;m]")  # or reversed, or underlined
ENDED = r"\[ended with (\d+)\]"


class Terminal:
    def __init__(self, socket: Path, env: dict[str, str]) -> None:
        self._socket, self._env = socket, env

    def tmux(self, *arguments: str) -> str:
        command = ["tmux", "-u", "-f", "/dev/null", "-S", str(self._socket), *arguments]
        return subprocess.run(command, env=self._env, check=True, capture_output=True, text=True).stdout

    def screen(self) -> str:
        """With colours, and with what has scrolled off."""
        text = self.tmux("capture-pane", "-p", "-e", "-J", "-S", "-")
        # An editor that redraws between two keys wipes a cell with a space, which looks like an empty one.
        text = "\n".join(line if BACKGROUND.search(line) else line.rstrip(" ") for line in text.split("\n"))
        modes = self.tmux("display-message", "-p", "alternate=#{alternate_on} cursor=#{cursor_flag}")
        return f"{text.rstrip()}\n--- {modes}"

    def wait_for(self, pattern: str) -> str:
        last, since, deadline = None, 0.0, time.monotonic() + WAIT_SECONDS
        while (now := time.monotonic()) < deadline:
            if (screen := self.screen()) != last:
                last, since = screen, now
            plain = re.sub(r"\x1b\[[\d;]*m", "", screen)
            if now - since >= STILL_SECONDS and re.search(f"{ENDED}|{pattern}", plain, re.M):
                return screen
            time.sleep(POLL_SECONDS)
        raise TimeoutError(last)


def converse(
    command: list[str], keys: list[tuple[str, str]], cwd: Path, env: dict[str, str]
) -> tuple[int | str, bytes]:
    """The status, and the screen before each of the keys and at the end."""
    terminal, screens = Terminal(Path(env["TMPDIR"]) / "tmux", env), []
    # The job gets the caller's variables and none of tmux's. The shell outlives a Ctrl-C, to tell the status.
    job = shlex.join(
        ["env", "-i", *(f"{name}={value}" for name, value in env.items()), "TERM=screen", *command]
    )
    script = f'trap : INT; {job}; echo "[ended with $?]"; read line'
    terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", str(cwd), "sh", "-c", script)
    try:
        for pattern, text in [*keys, (ENDED, "")]:
            screens.append(terminal.wait_for(pattern))
            if ended := re.search(ENDED, screens[-1]):
                return int(ended[1]), "".join(screens).encode()
            terminal.tmux("send-keys", "-H", *text.encode().hex(" ").split())
        raise AssertionError("the last wait returns only at the end")
    except TimeoutError as error:
        return "timed out", "".join([*screens, str(error)]).encode()
    finally:
        terminal.tmux("kill-server")
