"""Prints a regex for every text but those given, since a condition has no "not".

usage: other_than.py TEXT...   or   other_than.py --ending TEXT
"""

import re
import sys


def other_than(texts: set[str]) -> str:
    """After some start of a text, it stops short or goes another way."""
    ways = []
    for start in sorted({text[:length] for text in texts for length in range(len(text) + 1)}):
        following = "".join(sorted({text[len(start) :][:1] for text in texts if text.startswith(start)}))
        turn = f"[^{re.escape(following)}].*" if following else ".+"
        ways.append(f"{re.escape(start)}({turn})" + ("" if start in texts else "?"))
    return "|".join(ways)


def other_ending(text: str) -> str:
    return "|".join(f"(.*[^{re.escape(one)}])?{re.escape(text[at + 1 :])}" for at, one in enumerate(text))


if __name__ == "__main__":
    words = sys.argv[1:] or sys.exit(__doc__)
    print(other_ending(words[1]) if words[0] == "--ending" else other_than(set(words)))
