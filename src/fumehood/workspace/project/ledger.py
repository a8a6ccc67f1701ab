"""Facts about the user's files that outlast a run. Each is stored as one empty file.

approved    a version of a file that the host had in place, or that a person applied
unreviewed  a git object that a run committed as a file that the host runs; or a commit, or a whole
            repository, that could not be searched for those
secret      a file that was hidden for its secrets, and so must not show because a run has put it in git
planted     a file outside a workspace that a run put in git without seeing it
left-out    a large ignored path that a run has named as not covered by its checkpoint
downloaded  a symlink that came out of a sandbox, and that no later transfer may follow
"""

import os
from contextlib import suppress
from typing import Literal

from fumehood.evidence.state import create

VERSION = 1
Fact = Literal["approved", "unreviewed", "secret", "planted", "left-out", "downloaded"]


def folder(state: str, kind: Fact) -> str:
    return f"{state}/ledger/{VERSION}/{kind}"


def entry(state: str, kind: Fact, *fact: str) -> str:
    from hashlib import sha256

    return f"{folder(state, kind)}/{sha256(ascii(fact).encode()).hexdigest()}"


def has(state: str, kind: Fact, *fact: str) -> bool:
    return os.path.exists(entry(state, kind, *fact))


def add(state: str, kind: Fact, *fact: str) -> None:
    if not has(state, kind, *fact):
        os.close(create(entry(state, kind, *fact)))


def remove(state: str, kind: Fact, *fact: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(entry(state, kind, *fact))
