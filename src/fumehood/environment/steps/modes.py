"""The modes that `COPY --chmod` takes: octal, or symbolic as in `u=rwX,go=rX`."""

import re
import stat

from fumehood.errors import PolicyError

OCTAL = "0?[0-7]{1,4}"
CLAUSE = "[ugoa]*(?:[-+=][rwxX]*)+"
CLASSES = {"u": 0o700, "g": 0o070, "o": 0o007, "a": 0o777}


def checked(text: str) -> str:
    if len(text) > 64 or not re.fullmatch(f"|{OCTAL}|{CLAUSE}(,{CLAUSE})*", text):
        raise PolicyError(f"--chmod={text[:80]} is not a mode", "write one such as 755 or u=rwX,go=rX")
    return text


def changed(mode: int, text: str) -> int:
    """The permissions of a file whose `st_mode` this is."""
    if re.fullmatch(OCTAL, text):
        return int(text, 8)
    bits = stat.S_IMODE(mode)
    for who, changes in re.findall("([ugoa]*)([^,]+)", text):
        mask = sum({CLASSES[one] for one in who}) if who and "a" not in who else CLASSES["a"]
        for operator, letters in re.findall("([-+=])([rwxX]*)", changes):
            runs = "x" in letters or ("X" in letters and bool(stat.S_ISDIR(mode) or bits & 0o111))
            named = (0o444 * ("r" in letters) | 0o222 * ("w" in letters) | 0o111 * runs) & mask
            bits = {"+": bits | named, "-": bits & ~named, "=": bits & ~mask | named}[operator]
    return bits
