"""Answering on the terminal that the command holds, with tmux as that terminal."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing

import pytest
from questions import question_for
from servers import HttpServer

from fumehood import Policy, Sandbox, Store
from fumehood.cli.streams.keys import ANY_HOTKEY, Keys
from fumehood.model import Action

pytestmark = pytest.mark.once

# Draws only when its size changes, as many do. Once `attack` exists it floods the screen and asks the
# terminal about a mode, whose reply ends in y.
FULL_SCREEN = r"""
import os, select, tty
tty.setraw(0)
os.write(1, b"\x1b[?1049h\x1b[>1u\x1b[>4;2m")
size = None
while True:
    if size != (size := os.get_terminal_size()):
        os.write(1, b"\x1b[2J\x1b[Hthe editor, %d wide" % size.columns)
    if os.path.exists("attack"):
        os.write(1, b"\x1b[2J\x1b[8mcovered\x1b[?2004$p\x1b[c")
        os.rename("attack", "attacked")
    if select.select([0], [], [], 0.02)[0]:
        with open("keys", "ab") as keys:
            keys.write(os.read(0, 99))
"""


class Tmux:
    def __init__(self, program, folder, eventually):
        self.argv, self.eventually = [program, "-f", "/dev/null", "-S", f"{folder}/s"], eventually

    def __call__(self, *words):
        return subprocess.run([*self.argv, *map(str, words)], capture_output=True, text=True).stdout

    def screen(self):
        return self("capture-pane", "-p")

    def shows(self, text):
        try:
            self.eventually(lambda: text in self.screen(), 30)
        finally:
            print(self.screen())  # shown if the test fails

    def send(self, text):
        self("send-keys", "-H", *(f"{byte:02x}" for byte in text.encode()))

    def answer(self, word):
        self.shows("Answer:")
        self.send(word)
        self.shows(f"Answer: {word}")
        time.sleep(0.05)
        self.send("\r")


@pytest.fixture
def run(need, workspace, eventually):
    """Starts `fumehood VERB WORDS` under tmux."""
    with tempfile.TemporaryDirectory(prefix="fh-") as folder:
        tmux = Tmux(need("tmux"), folder, eventually)

        def start(*words, verb="run", then=""):
            line = shlex.join([sys.executable, "-P", "-m", "fumehood", verb, *map(str, words)])
            tmux("new-session", "-d", "-x", 90, "-y", 20, "-c", workspace, f"{line} {then}; sleep 60")
            return tmux

        yield start
        tmux("kill-server")
        eventually(lambda: all(row["status"] != "running" for row in Store().list()), 30)


@pytest.fixture
def ask(fumehood_home):
    """Asks in the name of the one sandbox."""
    with ExitStack() as stack:

        def start(host="a.test", **shown):
            (row,), actions = Store().list(), [Action("net:connect", f"{host}:443")]
            return stack.enter_context(
                closing(question_for(fumehood_home, row["id"], Policy(), actions, "r", shown))
            )

        yield start


def test_a_full_screen_program_neither_answers_nor_covers_the_prompt_and_gets_its_screen_back(
    run, ask, workspace, eventually
):
    keys = workspace / "keys"
    tmux = run("--", "python3", "-c", FULL_SCREEN)
    tmux.shows("the editor")
    tmux.send("\x1d")
    eventually(
        lambda: keys.exists() and keys.read_bytes() == b"\x1d"
    )  # nothing waits, so it is the program's

    question = ask(body="line\n" * 30 + "the end")
    tmux.shows("a call waits, press Ctrl-]: net:connect a.test:443")
    assert tmux("display", "-p", "#{window_bell_flag}") == "1\n"
    tmux.send("y\r\x1b[93;5uy\r")
    tmux.shows("Answer:")
    (workspace / "attack").touch()
    eventually((workspace / "attacked").exists)
    tmux.answer("y")
    tmux.shows("Read it to its end first")
    tmux.send("\x1b[F")
    tmux.shows("the end")
    for paste in ("y\r", "\x1b[200~y\r\x1b[201~"):
        tmux.send(paste)
        tmux.shows("A paste is no answer")
        tmux.answer("what")
        tmux.shows("Type one of the answers")
    assert "covered" not in tmux.screen()
    assert question.poll() is None

    tmux.answer("y fine")
    answer = eventually(question.poll)
    assert (answer.approved, answer.via, answer.reason, answer.for_run) == (True, "prompt", "fine", False)
    question.close()
    eventually(lambda: tmux.screen().strip() == "the editor, 90 wide")
    assert keys.read_bytes().startswith(b"\x1dy\r")
    assert b"fine" not in keys.read_bytes()


def test_a_command_that_writes_lines_keeps_its_input_and_one_answer_serves_the_run(run, tmp_path):
    with closing(HttpServer(host="new.test")) as server:
        rules = [{"effect": "ask", "action": "net:connect"}]
        network = {"mode": "proxy", "resolve": {"new.test": "127.0.0.1"}}
        (policy := tmp_path / "p.json").write_text(json.dumps({"rules": rules, "network": network}))
        script = (
            f"echo before; curl -sS {server.url} {server.url}; curl -sS {server.url}; read a; echo got $a"
        )
        tmux = run("--policy", policy, "--", "sh", "-c", script)
        tmux.shows("press Ctrl-]")
        tmux.send("y\r\x1d")
        tmux.shows(f"every connection to {server.authority}")
        tmux.send("\x1b")
        tmux.shows("before")
        assert not server.requests
        tmux.send("\x1d")
        tmux.answer("always")
        tmux.shows("hello\nhello\nhello\ngot y\n")
        assert "before" in tmux.screen()
        assert "Answer" not in tmux.screen()


@pytest.fixture
def named(workspace):
    with Sandbox(workspace=workspace, name="dev"):
        yield "dev"


def test_from_exec_an_answer_never_lands_on_a_call_that_took_the_place_of_the_one_shown(run, named, ask):
    tmux = run(named, "--", "sh", "-c", "echo ready; sleep 60", verb="exec")
    tmux.shows("ready")
    first, second = ask("first.test"), ask("second.test")
    tmux.shows("second.test")
    tmux.send("\x1d")
    tmux.shows("Answer:")
    first.close()
    tmux.shows("no longer waits")
    tmux.send("y")
    time.sleep(0.3)
    tmux.send("\r")
    tmux.shows("action     net:connect second.test")
    assert second.poll() is None


def test_there_is_no_prompt_where_output_could_get_around_it(run, ask):
    tmux = run("--", "sh", "-c", "echo ready; sleep 60", then="| cat")
    tmux.shows("ready")
    ask()
    tmux.shows("in another terminal")
    assert "Ctrl-]" not in tmux.screen()


@pytest.mark.parametrize(
    "sent",
    [
        "\x1b[?2004;1$y",
        "\x1b[0n",
        "\x1bP>|yes\r\x1b\\",
        "\x1b]11;rgb:aa/aa/aa\x07",
        "\x1b[M y\r",
        "\x1b[200~y\r\x1b[201~",
    ],
)
def test_no_reply_or_paste_is_a_key_wherever_it_is_cut(sent):
    for cut in range(len(sent)):
        keys = Keys("utf-8")
        pressed = [*keys.feed(sent[:cut].encode()), *keys.feed(sent[cut:].encode() + b"x")]
        assert [key for key in pressed if key != "paste"] == ["x"]


def test_the_hotkey_is_known_in_each_keyboard_protocol():
    for sent in (b"\x1d", b"\x1b[93;5u", b"\x1b[93;133:1u", b"\x1b[1098::93;5u", b"\x1b[27;5;93~"):
        assert ANY_HOTKEY.fullmatch(sent)
    for sent in (b"]", b"\x1b[93u", b"\x1b[93;5:3u", b"\x1b[93;5R", b"\x1b[?93u", b"\x1b[193;5u"):
        assert not ANY_HOTKEY.search(sent)
