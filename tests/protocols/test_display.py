import re
import subprocess
from random import Random

import pytest

from fumehood.protocols.display import Display
from fumehood.protocols.escapes import MAX_STRING, Parser

KEPT = [
    "plain é 日本\t\b\a\r\n",
    "\x1b[1;38;2;1;2;3;4:3mcolour\x1b[0m",
    "\x1b]0;a títle\x07",
    "\x1b]2;title\x1b\\",
    "\x1b]8;id=1;https://example.test/a;b\x1b\\link\x1b]8;;\x1b\\",
    "\x1b[?1049h\x1b[22;0;0t\x1b[?1h\x1b=\x1b[H\x1b[2J\x1b[3;9r\x1b[?25l\x1b[?1006;1000h\x1b[2 q\x1b[>4;2m",
    "\x1b(0qqq\x1b(B\x1b7\x1bM\x1b8\x1b[2L\x1b[5@\x1b[3b\x1b[>1u\x1b[<u",
    "\x1b[6n\x1b[c\x1b[>c\x1b[?2026$p\x1b]11;?\x07",
]
DROPPED = {
    "clipboard": "\x1b]52;c;Y2FuYXJ5\x07",
    "clipboard, padded": "\x1b]052;c;Y2Fu\nYXJ5\x1b\\",
    "clipboard, long": "\x1b]52;c;" + "A" * 2 * MAX_STRING + "\x07",
    "clipboard read": "\x1b]52;c;?\x07\x1b]5522;type=read\x1b\\",
    "file transfer": "\x1b]1337;File=name=YQ==:YQ==\x07\x1b]5113;ac=send\x1b\\\x18",
    "graphics from a file": "\x1b_Ga=T,t=f;YQ==\x1b\\",
    "notifications": "\x1b]9;a\x07\x1b]777;notify;a;b\x07\x1b]99;;a\x1b\\",
    "remote control": "\x1bP@kitty-cmd{}\x1b\\\x1bP1000p\x1b\\",
    "folder, font and log file": "\x1b]7;file:///tmp\x07\x1b]50;fixed\x07\x1b]46;log\x07\x1b[?46h",
    "a link that starts a program": "\x1b]8;;ssh://example.test\x07",
    "read-back": "\x1b[21t\x1b[20t\x05\x1bP$qm\x1b\\\x1bP+q6b\x1b\\\x1b[1;1;1;1;1;1*y\x1b]50;?\x07",
    "the window": "\x1b[2t\x1b[3;0;0t\x1b[8;1;1t\x1b[?3h",
    "key remapping": "\x1bP0;1|17/61\x1b\\\x1b[0;59;13p\x1bP+p61\x1b\\",
    "printing": "\x1b[5i\x1b[0i\x1b[?5i",
    "tmux": "\x1bPtmux;\x1b\x1b]52;c;YQ==\x07\x1b\\",
    "screen": "\x1bP\x1b]52;c;YQ==\x07\x1b\\\x1bkname\x1b\\\x1b]83;detach\x07",
    "8-bit": "\x9d52;c;YQ==\x9c\x9b21t\x90$qm\x9c",
    "8-bit bytes": "\udc9d52;c;YQ==\udc9c\udc9b21t",
    "another language": '\x1b%@\x1b G\x1b[?2l\x1b[?38h\x1b[62;0"p',
    "a title that holds controls": "\x1b]0;a\rb\x07\x1b]0;a\x9b21t\x07",
    "a title cut short": "\x1b]0;a\x1b]52;c;YQ==\x07",
    "too many parameters": "\x1b[" + "1;" * 200 + "m",
}
# Written apart from the parser: all that a terminal may be left to interpret.
SAFE = re.compile(
    r"(?:[^\x01-\x06\x10-\x1f\x80-\x9f\udc80-\udc9f]|\x1b[()#]?[0-9=>A-MBc]|\x1b\[[ -?]*[@-hl-z`]"
    r"|\x1b\](?:[0128]|4|1[0-2]|104|11[0-2]|133)(?:;[^\x00-\x1f\x80-\x9f]*)?(?:\x07|\x1b\\))*"
)


def encode(text):
    return text.encode(errors="surrogateescape")


def shown(*pieces, **options):
    display = Display(**options)
    return b"".join(map(display.filter, pieces)) + display.filter(b"", final=True)


def splits(data):
    yield [data[n : n + 1] for n in range(len(data))]
    for cut in range(0, len(data), 1 + len(data) // 200):
        yield [data[:cut], data[cut:]]


@pytest.mark.parametrize("text", KEPT)
def test_drawing_titles_and_links_pass_at_every_split(text):
    for pieces in splits(encode(text)):
        assert shown(*pieces) == encode(text)


@pytest.mark.parametrize("kind", DROPPED)
def test_what_acts_on_the_host_is_dropped_at_every_split(kind):
    for pieces in splits(encode(f"<{DROPPED[kind]}>")):
        assert shown(*pieces) == b"<>"


def test_any_mixture_gives_the_same_safe_output_at_every_split():
    random = Random(0)
    whole = [encode(text) for text in (*KEPT, *DROPPED.values()) if len(text) < 200]
    for _ in range(100):
        parts = [
            random.choice([*whole, b"\x1b", b"\xc2", b"\xe2\x80", random.randbytes(3)]) for _ in range(5)
        ]
        data = b"".join(part[random.randrange(2) : random.randint(1, 2 * len(part))] for part in parts)
        out = shown(data)
        assert SAFE.fullmatch(out.decode(errors="surrogateescape")), data
        assert shown(out) == out, data
        for pieces in splits(data):
            assert shown(*pieces) == out, pieces


@pytest.mark.parametrize("start", [b"\x1b]0;", b"\x1b[", b"\x1b ", b"\x1bP"])
def test_a_sequence_with_no_end_is_not_kept(start):
    parser = Parser()
    for data in (start, *[b" " * 65536] * 20):
        assert not list(parser.feed(data))
        assert len(parser._body) <= MAX_STRING + 1


def test_a_stray_byte_hides_no_more_than_its_line():
    assert shown(b"caf\xe9 \x93\x9d lost\nnext") == b"caf\xe9 \xef\xbf\xbd\nnext"


def test_the_8_bit_controls_of_a_legacy_locale_are_seen():
    assert shown(b"\xe2\x80\x9d52;c;YQ==\x07\xe9", encoding="latin-1") == b"\xe2\xe9"


def test_a_question_is_dropped_when_its_answer_would_go_to_the_shell():
    assert shown(encode(KEPT[-1]), can_ask=False) == b""


def test_only_the_known_modes_of_a_list_pass():
    assert shown(b"\x1b[?46;25;3;1000h") == b"\x1b[?25;1000h"


def test_the_shells_own_keyboard_levels_are_out_of_reach():
    assert shown(b"\x1b[=1u\x1b[<9u\x1b[<u") == b"\x1b[>0u\x1b[=1u\x1b[<1u"


def test_a_program_that_tidies_up_needs_no_reset():
    display = Display()
    display.filter(b"\x1b[?1049h\x1b[?25l\x1b[31m\x1b]11;red\x07\x1b[>1u")
    assert display.reset() == b"\x1b[<1u\x1b[?25h\x1b[?1049l\x1b[m\x1b]111\x1b\\"
    display.filter(b"\x1b[<u\x1b[m\x1b]111\x07\x1b[?25h\x1b[?1049l")
    assert display.reset() == b""


FLAGS = (
    "alternate_on cursor_flag insert_flag keypad_cursor_flag keypad_flag mouse_any_flag mouse_sgr_flag "
    "origin_flag wrap_flag scroll_region_upper scroll_region_lower"
)


def test_a_real_terminal_is_as_it_was_after_a_reset(tmp_path, need, eventually):
    need("tmux")
    display = Display()
    mess = display.filter(encode(KEPT[5]) + b"\x1b[4h\x1b[?7l\x1b[?6h")
    outputs = {"fresh": b"", "mess": mess, "reset": mess + display.reset()}
    outputs["resumed"] = outputs["reset"] + display.resume()

    def tmux(*words):
        command = ["tmux", "-f", "/dev/null", "-S", "socket", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    def state(name):
        (tmp_path / name).write_bytes(outputs[name] + b"\x1b]2;shown\x07")
        tmux("new-session", "-d", "-s", name, "sh", "-c", f"cat {name}; exec sleep 60")
        eventually(lambda: tmux("display", "-p", "-t", name, "#{pane_title}") == "shown\n")
        return tmux("display", "-p", "-t", name, " ".join(f"#{{{flag}}}" for flag in FLAGS.split())).split()

    try:
        fresh, messy, reset, resumed = map(state, outputs)
    finally:
        tmux("kill-server")
    assert all(before != after for before, after in zip(fresh, messy, strict=True))
    assert (reset, resumed) == (fresh, messy)


def test_resuming_leaves_the_cursor_where_the_shell_put_it():
    display = Display()
    display.filter(b"\x1b[1;40r")  # vim leaves this set, and to set it moves the cursor to the top
    assert display.resume() == b"\x1b7\x1b[1;40r\x1b8"
