"""What a workload may say to the user's terminal, and how to take it back.

An allow-list: drawing, titles, links, and the modes and questions that full-screen programs need. Each mode
that passes is one that `reset` undoes. Each question has an answer of fixed form, with no text and no line
end of the workload's choosing, since a terminal answers by typing.
"""

import re

from fumehood.protocols.escapes import ESC, ST, Parser, Token

CSI, OSC = ESC + "[", ESC + "]"
ALTERNATE_SCREENS = ("?47", "?1047", "?1049")
CURSOR = "?25"
ON_AT_FIRST = {"?7", CURSOR, "34"}  # wrapping; the cursor; its normal size in screen and tmux
MODES = {
    *ON_AT_FIRST,
    *ALTERNATE_SCREENS,
    *("4", "?4", "?5", "?6", "?12", "?45", "?69"),  # insert, smooth scroll, reverse, origin, blink, margins
    *("?1", "?66", "?2004", "?7727"),  # cursor keys, keypad, bracketed paste, the Escape key
    *("?9", "?1000", "?1002", "?1003", "?1005", "?1006", "?1007", "?1015", "?1016"),  # the mouse
    *("?1004", "?2031", "?2048"),  # reports of focus, colour scheme and size
    *("?2026", "?2027"),  # synchronised output, grapheme clusters
}
MAX_KEYBOARD_LEVELS = 16

_CONTROLS = re.compile(
    r"""(?P<home>H)
      | (?P<move>[0-9;]*[AFHdf])
      | (?P<draw>[0-9;]*[@B-EGI-MPSTXZ`abegsu] | \?[0-2]?[JK] | \?1048[hl] | 2[23](;[0-2]){0,2}t)
      | (?P<style>[0-9;:]*m)
      | (?P<mode>\??[0-9;]+[hl])
      | (?P<region>[0-9;]*r)
      | (?P<shape>[0-6]?\ q)
      | (?P<other_keys>>4(;[0-3]?)?m)
      | (?P<keyboard>[<>][0-9]{0,3}u | =[0-9]{1,3}(;[1-3])?u)
      | (?P<soft_reset>!p)
      | (?P<question>>?0?c | >0?q | [56]n | \?(6|996)n | \?u | \?4m | \??[0-9]{1,4}\$p | 1[468]t)""",
    re.VERBOSE,
)
_COMMANDS = re.compile(
    r"""(?P<label>[012];.* | 8;[^;]*;((?i:https?|ftp|file|mailto):.*)? | 133;[A-D](;[0-9]*)?)
      | (?P<question>(4;[0-9]{1,3}|1[0-2]);\?)
      | (?P<colour>(4(;[0-9]{1,3};[\w#:/]+)+|1[0-2];[\w#:/]+))
      | (?P<colour_reset>104(;[0-9]{0,3})* | 11[0-2];?)""",
    re.VERBOSE | re.ASCII,
)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\udc80-\udc9f]")
_STYLE = re.compile(r"\x1b\[[0-9;:]*m")


class Display:
    """One stream on its way to a terminal. Questions pass only if the command can be given the answers."""

    def __init__(self, encoding: str = "utf-8", *, can_ask: bool = True) -> None:
        self._parser = Parser(encoding)
        self._encoding, self._can_ask = encoding, can_ask
        self._modes: dict[str, bool] = {}  # those that are not as at first
        self._changes: dict[str, tuple[str, str]] = {}  # any other setting: what made it, and what undoes it
        self._keyboards: tuple[list[str], list[str]] = ([], [])  # kitty's stack for each of the two screens
        self.questions = 0
        self.moves = 0  # of the cursor, to lines that are already written
        self.homes = 0  # moves to the top corner, which `clear` makes too
        self.is_mid_line = False

    @property
    def is_alternate(self) -> bool:
        return any(name in self._modes for name in ALTERNATE_SCREENS)

    def filter(self, data: bytes, final: bool = False) -> bytes:
        kept = "".join(map(self._pass, self._parser.feed(data, final)))
        return kept.encode(self._encoding, "surrogateescape")

    def reset(self) -> bytes:
        """Puts the terminal back as it was. Empty if the command has done so itself."""
        main, alternate = (f"{CSI}<{len(stack)}u" if stack else "" for stack in self._keyboards)
        if alternate and not self.is_alternate:
            alternate = f"{CSI}?1049h{alternate}{CSI}?1049l"
        modes = [f"{CSI}{name}{'l' if on else 'h'}" for name, on in reversed(self._modes.items())]
        return "".join([alternate, *modes, main, *(undo for _, undo in self._changes.values())]).encode()

    def resume(self) -> bytes:
        """Undoes `reset`."""
        main, alternate = ("".join(stack) for stack in self._keyboards)
        modes = [f"{CSI}{name}{'h' if on else 'l'}" for name, on in self._modes.items()]
        changes = [made for made, _ in self._changes.values()]
        return "".join([main, *modes, alternate * self.is_alternate, *changes]).encode()

    def _pass(self, token: Token) -> str:
        if token.kind == "text":
            return self._text(token.body)
        if token.kind == "escape":
            return self._escape(token.body + token.end)
        if token.kind == "control":
            return self._control(token.body, token.end)
        return self._command(token.body, token.end)

    def _note(self, name: str, is_changed: bool, made: str, undo: str) -> None:
        if is_changed:
            self._changes[name] = (made, undo)
        else:
            self._changes.pop(name, None)

    def _ask(self, sequence: str) -> str:
        self.questions += self._can_ask
        return sequence * self._can_ask

    def _text(self, text: str) -> str:
        shown = text
        if (last := text.rfind(ESC)) >= 0:
            style = text[last : text.index("m", last) + 1]
            self._note("style", bool(style[2:-1].strip("0;")), style, CSI + "m")
            shown = _STYLE.sub("", text[max(text.rfind("\n"), 0) :])
        if "\x0e" in text or "\x0f" in text:
            self._note("shift", text.rfind("\x0e") > text.rfind("\x0f"), "\x0e", "\x0f")
        if shown := shown.rstrip("\r"):
            self.is_mid_line = shown[-1] != "\n"
        return text

    def _escape(self, name: str) -> str:
        if name in ("=", ">"):
            self._note("keypad", name == "=", ESC + "=", ESC + ">")
        elif name in ("(0", "(A", "(B"):
            self._note("characters", name != "(B", ESC + name, ESC + "(B")
        elif name in ("M", "8"):
            self.moves += 1
        elif name not in ("7", "D", "E", "H", "c", ")0", ")B", "#3", "#4", "#5", "#6"):
            return ""
        return ESC + name  # terminals differ in what their own resets undo, so those leave our notes alone

    def _control(self, body: str, end: str) -> str:
        match, sequence = _CONTROLS.fullmatch(body + end), CSI + body + end
        match match and match.lastgroup:
            case None:
                return ""
            case "style":
                return self._text(sequence)
            case "home":
                self.homes += 1
                self.is_mid_line = False
            case "move":
                self.moves += 1
            case "mode":
                return self._set_modes(body, end)
            case "region":  # setting it moves the cursor
                self._note("region", bool(body.strip(";")), f"{ESC}7{sequence}{ESC}8", f"{ESC}7{CSI}r{ESC}8")
            case "shape":
                self._note("shape", body not in (" ", "0 "), sequence, CSI + "0 q")
            case "other_keys":
                self._note("other_keys", body[3:] not in ("", "0"), sequence, CSI + ">4m")
            case "keyboard":
                return self._set_keyboard(body)
            case "question":
                return self._ask(sequence)
        return sequence

    def _set_modes(self, body: str, end: str) -> str:
        mark = "?" * body.startswith("?")
        numbers = [number for number in body.lstrip("?").split(";") if mark + number in MODES]
        for name in (mark + number for number in numbers):
            if name in ALTERNATE_SCREENS and end == "l":
                self._modes = {
                    other: on for other, on in self._modes.items() if other not in ALTERNATE_SCREENS
                }
            elif (end == "h") == (name in ON_AT_FIRST):
                self._modes.pop(name, None)
            else:
                self._modes[name] = end == "h"
        return f"{CSI}{mark}{';'.join(numbers)}{end}" if numbers else ""

    def _set_keyboard(self, body: str) -> str:
        """The command works on levels of its own, above any that the user's shell has pushed."""
        stack, sequence = self._keyboards[self.is_alternate], f"{CSI}{body}u"
        if body[0] == "<":
            wanted = int(body[1:] or 1) or 1
            if wanted > len(stack):
                sequence = f"{CSI}<{len(stack)}u" if stack else ""
            del stack[-wanted:]
        elif body[0] == ">":
            if len(stack) == MAX_KEYBOARD_LEVELS:
                return ""
            stack.append(sequence)
        elif stack:
            stack[-1] = stack[-1].partition("u")[0] + "u" + sequence
        else:
            stack.append(sequence := f"{CSI}>0u{sequence}")
        return sequence

    def _command(self, body: str, end: str) -> str:
        match, sequence = not _UNPRINTABLE.search(body) and _COMMANDS.fullmatch(body), OSC + body + end
        if not match:
            return ""
        if match.lastgroup == "question":
            return self._ask(sequence)
        number = body.partition(";")[0]
        if match.lastgroup == "colour":
            self._note(number, True, sequence, f"{OSC}{100 + int(number)}{ST}")
        elif match.lastgroup == "colour_reset" and body.rstrip(";") == number:
            self._changes.pop(str(int(number) - 100), None)
        elif number == "8":
            self._note("link", bool(body.split(";", 2)[2]), "", f"{OSC}8;;{ST}")
        return sequence
