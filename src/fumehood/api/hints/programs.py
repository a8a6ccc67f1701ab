"""Programs, interpreters and libraries that the caller would have found, and the command did not."""

import os
import re
import shlex
import signal
from collections.abc import Iterator
from glob import escape, glob

from fumehood.api.hints.inquiry import Hint, Inquiry
from fumehood.api.hints.paths import unreadable
from fumehood.planner.installations import installation_around
from fumehood.workspace.files.host import Host, within

MAX_NAMES = 4  # of each kind
MAX_FOLDERS = 64  # of one search path
NAME = r"([\w./+@-]{1,200})"
QUOTE = "['\"\u2018\u2019]"
NOT_FOUND = re.compile(
    "|".join(
        (
            rf"(?:^|: ){QUOTE}?{NAME}{QUOTE}?: (?:[Cc]ommand )?not found$",  # sh, bash and init
            rf"command not found: {NAME}$",  # zsh
            rf"(?:^|: ){NAME}: (?:cannot execute: required file not found|\S{{1,200}}: bad interpreter)",
            rf"^(?:\S{{0,40}}/)?(?:env|g?make(?:\[\d+\])?|xargs|find): {QUOTE}?{NAME}{QUOTE}?: No such file",
            rf"failed to run command {QUOTE}{NAME}{QUOTE}: No such file",  # timeout, nice and nohup
            rf"^FileNotFoundError: \[Errno 2\] No such file or directory: '{NAME}'",
            rf"\bspawn(?:Sync)? {NAME} ENOENT",
            rf'exec: "{NAME}": executable file not found',
            rf"cannot run {NAME}: No such file",  # git
        )
    )
)
NOT_RUN = re.compile(rf"^fumehood: {NAME} was not run: ")
ELF_32 = b"\x7fELF\x01"
# The complaint, the variables that say where to look, and the names that would have been found.
SEARCHES = (
    (rf"(?<!\S){NAME}: cannot open shared object file", ("LD_LIBRARY_PATH",), ("{}",)),
    (r"No module named '?(\w{1,200})'?$", ("PYTHONPATH",), ("{}", "{}.py")),
    (rf"Cannot find module '{NAME}'", ("NODE_PATH",), ("{}", "{}.js")),
    (rf"Package {NAME} was not found in the pkg-config", ("PKG_CONFIG_PATH",), ("{}.pc",)),
    (
        rf"fatal error: '?{NAME}(?:: No such|' file not)",
        ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
        ("{}",),
    ),
    (rf"cannot find -l{NAME}", ("LIBRARY_PATH",), ("lib{}.so", "lib{}.a")),
)


def missing_programs(inquiry: Inquiry, lines: list[str], is_shown: bool) -> Iterator[Hint]:
    """`is_shown` if the user has seen the output, where a stand-in on PATH has given its own remedy."""
    for name in names_in(NOT_FOUND, lines):
        if inside := _inside(inquiry, name):
            yield from _missing_interpreter(inquiry, inside)
        else:
            yield from _not_granted(inquiry, name)
    for name in names_in(NOT_RUN, lines):
        yield from (hint for hint in _not_granted(inquiry, name) if hint.caution or not is_shown)


def foreign_programs(inquiry: Inquiry, commands: list[str]) -> Iterator[Hint]:
    """Seccomp fails every system call of a 32-bit program, which usually crashes with no message."""
    for name in commands[:MAX_NAMES] if inquiry.exit_code == 128 + signal.SIGSEGV else ():
        if start_of(inquiry, _inside(inquiry, name)).startswith(ELF_32):
            fact = f"{name} is a 32-bit program, and a sandbox allows only 64-bit system calls"
            yield Hint(fact, "use a 64-bit build, or run it outside")


def _inside(inquiry: Inquiry, name: str) -> str:
    places = [name] if "/" in name else _along(inquiry.inside.get("PATH", ""), name)
    return next(filter(inquiry.has, places), "")


def start_of(inquiry: Inquiry, path: str) -> bytes:
    place = inquiry.place(path) if path else None
    return Host().read(place.host) if place and place.host else b""


def on_callers_path(inquiry: Inquiry, name: str) -> str | None:
    return next(filter(_is_program, _outside(inquiry, "PATH", name)), None)


def _not_granted(inquiry: Inquiry, name: str) -> Iterator[Hint]:
    if "/" in name or not (found := on_callers_path(inquiry, name)):
        return
    if (place := inquiry.place(found)) and place.mount.target in inquiry.refusals.hidden:
        yield from filter(None, [unreadable(inquiry, place)])
    elif inquiry.has(found) and (hints := list(_missing_interpreter(inquiry, found))):
        yield from hints
    elif not (inquiry.has(found) and _inside(inquiry, name)):
        folders = [os.path.dirname(path) for path in (found, os.path.realpath(found))]
        first, real = (installation_around(Host(), one, inquiry.caller_home) or one for one in folders)
        grants = [first, *[real] * (not within(real, os.path.realpath(first)))]
        fact = f"{name} is on your PATH, as {found}, but not in the sandbox"
        yield _granting(inquiry, fact, grants, [], f"add {folders[0]} to the PATH that you set inside")


def missing_libraries(inquiry: Inquiry, lines: list[str]) -> Iterator[Hint]:
    for complaint, variables, forms in SEARCHES:
        for name in names_in(re.compile(complaint), lines):
            if not name.startswith(("/", ".")):
                yield from _missing_library(inquiry, name, variables, [form.format(name) for form in forms])


def _missing_library(
    inquiry: Inquiry, name: str, variables: tuple[str, ...], files: list[str]
) -> Iterator[Hint]:
    for variable in variables:
        for folder in _outside(inquiry, variable, ""):
            if any(os.path.exists(folder + file) for file in files):
                passed = [variable] * (variable not in inquiry.inside)
                if passed or not inquiry.has(folder):
                    path = folder[:-1]
                    fact = f"{name} is in {path}, which your {variable} names, but the sandbox lacks that"
                    yield _granting(inquiry, fact, [path], passed)
                return
    if "PYTHONPATH" in variables and "VIRTUAL_ENV" not in inquiry.inside:
        for folder in glob(f"{escape(inquiry.caller_home)}/.local/lib/python3*/site-packages"):
            if any(os.path.exists(f"{folder}/{file}") for file in files) and not inquiry.has(folder):
                fact = f"{name} is installed in your home, which is not inside"
                yield _granting(inquiry, fact, [folder], [])


def _missing_interpreter(inquiry: Inquiry, script: str) -> Iterator[Hint]:
    """The kernel reports it as if the script itself were missing."""
    found = re.match(rb"#![ \t]*(/[^\s\0]{1,255})", start_of(inquiry, script))
    if found and _is_program(path := os.fsdecode(found[1])) and not inquiry.has(path):
        top = os.path.dirname(os.path.dirname(path))
        fact = f"{script} is run by {path}, which exists on the host, but is not granted to the sandbox"
        yield _granting(
            inquiry, fact, [top if os.path.exists(f"{top}/pyvenv.cfg") else path], []
        ).without_risky_grant()


def _granting(inquiry: Inquiry, fact: str, grants: list[str], passed: list[str], otherwise: str = "") -> Hint:
    grants = [path for path in grants if not inquiry.has(path)]
    for path in grants:
        if not (remedy := inquiry.refusals.remedy_for(path, writing=False)).startswith("add "):
            return Hint(fact, remedy)
    options = [*(f"--read {shlex.quote(path)}" for path in grants), *(f"--env {name}" for name in passed)]
    caution = next(filter(None, map(inquiry.caution, grants)), "")
    return Hint(fact, f"add {' '.join(options)}" if options else otherwise, caution)


def names_in(pattern: re.Pattern[str], lines: list[str]) -> list[str]:
    found = filter(None, map(pattern.search, lines))
    return list(dict.fromkeys(match[match.lastindex or 0] for match in found))[-MAX_NAMES:]


def _along(search_path: str, name: str) -> list[str]:
    folders = search_path.split(":")[:MAX_FOLDERS]
    return [os.path.join(folder, name) for folder in folders if folder.startswith("/")]


def _outside(inquiry: Inquiry, variable: str, name: str) -> list[str]:
    return _along(inquiry.outside.get(variable, ""), name)


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
