"""The start-up parameter `options`: settings, written as the server's command line."""

import re

_WORD = re.compile(r"(?:\\.|[^\\\s])+", re.ASCII | re.DOTALL)
NAME = re.compile(r"[a-z_][a-z0-9_.]{0,127}")


def parse(options: str) -> dict[str, str]:
    """Raises ValueError for anything but `-c name=value` and `--name=value`."""
    words = (re.sub(r"(?s)\\(.)", r"\1", word) for word in _WORD.findall(options))
    found = {}
    for word in words:
        name, equals, value = (next(words, "") if word == "-c" else word[2:]).partition("=")
        if not (word.startswith(("-c", "--")) and equals):
            raise ValueError(word)
        found[name.lower().replace("-", "_")] = value
    return found


def write(settings: dict[str, str]) -> str:
    """The names must match NAME."""
    words = (
        re.sub(r"[\\\s]", r"\\\g<0>", f"{name}={value}", flags=re.ASCII) for name, value in settings.items()
    )
    return " ".join(f"-c {word}" for word in words)
