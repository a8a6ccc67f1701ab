"""The PATH inside: a name leads to the program that it leads to outside, or to a script that says why not.

A search of PATH passes over what is missing, a dangling symlink, and a script whose interpreter is missing.
It would then silently run the next program of that name.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from fumehood.ipc.plan import HOME
from fumehood.planner.installations import MAX_ENTRIES, installation_around
from fumehood.planner.layout import Layout
from fumehood.planner.programs import interpreter
from fumehood.planner.toolchains import TOOLS, Toolchains, is_system, is_windows
from fumehood.workspace.files.host import MAX_LINKS, Host, parent, within, within_any

MAX_NAMES = 100_000  # in one folder
MAX_UNIQUE = 128  # of the names that no other program has; beyond that, they are just not found
HIDDEN = "which the policy hides"
SCRIPT = """#!/bin/sh
name=${{0##*/}} folder={folder}
{again}case $name in
{cases}esac
printf 'fumehood: %s was not run: outside the sandbox it is %s, %s\\n' "$name" "$folder/$name" "$why" >&2
exit 127
"""
# A run can repair a program in a writable folder, for example by making its venv again.
AGAIN = '[ -r "$folder/$name" ] && (: <"$folder/$name") 2>/dev/null && exec "$folder/$name" "$@"\n'


class DependentProgram(NamedTuple):
    name: str
    needs: str  # where it is a symlink to, or its interpreter
    is_direct: bool  # `needs` is not itself a symlink


def names_in(host: Host, folder: str) -> frozenset[str]:
    return frozenset(entry.name for entry in host.entries(folder, MAX_NAMES))


def dependent_programs(host: Host, folder: str, has_scripts: bool) -> list[DependentProgram]:
    """The programs in a folder that need something outside it."""
    leads = {}
    for entry in host.entries(folder, MAX_NAMES):
        with contextlib.suppress(OSError):
            if entry.is_symlink():
                leads[entry.name] = os.readlink(entry.path)
            elif has_scripts and len(leads) < MAX_ENTRIES:
                leads[entry.name] = interpreter(entry.path)
    found = []
    for name, lead in leads.items():
        for _ in range(MAX_LINKS):
            if lead and "/" not in lead:  # another name in this folder
                lead = leads.get(lead, "")
        if "/" in lead:
            found.append(DependentProgram(name, path := os.path.join(folder, lead), not os.path.islink(path)))
    return found


class SearchPath:
    """Works out the PATH inside. The layout's grants and masks must be final."""

    def __init__(
        self, host: Host, layout: Layout, tools: Toolchains, home: str, has_named_home: bool
    ) -> None:
        self._host, self._layout, self._tools, self._home = host, layout, tools, home
        self._hidden = {path for path, mask in layout.masks.items() if mask.kind == "hide"}
        self._room = MAX_UNIQUE
        self.withheld: set[str] = set()
        entries, last = [f"{HOME}/.local/bin"] * has_named_home, list[str]()
        # Windows' folders come last, where they can hide nothing.
        done = {
            real for _, real in takewhile(lambda it: is_windows(it[1]) or not it[1], reversed(tools.path))
        }
        for index, (entry, real) in enumerate(tools.path):
            if not real:  # relative, or not there yet: inside, it means what it means outside
                if not entry.startswith("/") or layout.writable(host.trace(entry).real):
                    entries.append(entry)
                continue
            if real == f"{home}/.local/bin":
                entries.append(f"{HOME}/.local/bin")
            is_kept = self._shows(real) or real in tools.in_part
            reasons = {} if real in done else self._reasons(real)
            done.add(real)
            if reasons:
                (entries if self._keep_needed(reasons, index) or is_kept else last).append(
                    self._add_stand_ins(index, entry, real, reasons)
                )
            entries += [entry] * is_kept
        self.text = ":".join(dict.fromkeys(filter(None, entries + last)))

    def _shows(self, path: str) -> bool:
        return self._layout.visible(path) and not within_any(path, self._hidden)

    def _reasons(self, folder: str) -> dict[str, str]:
        """Why each name in a folder cannot be run inside. Some may not be programs."""
        host, layout = self._host, self._layout
        reasons = {path.rpartition("/")[2]: HIDDEN for path in self._hidden if parent(path) == folder}
        if within_any(folder, self._hidden):
            return dict.fromkeys(host.cached(names_in, folder), HIDDEN)
        is_shown, base = layout.visible(folder), layout.under(folder)
        # Most links stay within their installation, and there can be thousands.
        whole = [base.target] if base and base.kind == "read" and not self._hidden else []
        if is_system(folder):
            links = (link for link in self._tools.system_links if parent(link) == folder)
            programs = [DependentProgram(link.rpartition("/")[2], link, False) for link in links]
        else:
            programs = host.cached(dependent_programs, folder, folder in self._tools.collections)
        needs = {
            name: list(self._missing(path))
            for name, path, is_direct in programs
            if not (is_direct and within_any(os.path.normpath(path), whole))
        }
        for name in needs if is_shown else host.cached(names_in, folder):
            path, missing = f"{folder}/{name}", needs.get(name, [])
            if not (is_shown or layout.visible(path) or path in layout.links):
                missing = [self._to_grant(path, folder), *missing]
            if missing and within_any(missing[-1], self._hidden):
                reasons[name] = HIDDEN
            elif missing:
                grants = " ".join(f"--read {shlex.quote(path)}" for path in dict.fromkeys(missing))
                reasons.setdefault(name, f"which is not granted; add {grants}")
        return reasons

    def _to_grant(self, program: str, otherwise: str) -> str:
        if within_any(program, self._hidden) or within(self._home, otherwise):
            return program
        return installation_around(self._host, parent(program), self._home) or otherwise

    def _missing(self, path: str) -> Iterator[str]:
        found, layout = self._host.trace(path), self._layout
        if not found.mode or layout.shows(found.real) != layout.visible(found.real):
            return
        if not self._shows(found.real):
            yield self._to_grant(found.real, found.real)
        elif any(not (layout.shows(at) or at in layout.links or within(at, "/etc")) for at in found.links):
            yield os.path.normpath(path)

    def _keep_needed(self, reasons: dict[str, str], index: int) -> bool:
        """Drops the names that need no stand-in. Returns whether another program has one of the rest."""
        host, path = self._host, self._tools.path
        folder = path[index][1]
        earlier = {real for _, real in path[:index] if real}
        later = {real for _, real in path[index + 1 :] if real} - earlier - {folder}
        contested = {name for real in later for name in host.cached(names_in, real) & reasons.keys()}
        for name in sorted(reasons):
            # The workload can read the names, so it must not choose a folder to have them listed.
            is_wanted = name in contested or (self._room > 0 and folder not in self._tools.planted)
            if not (is_wanted and name.isprintable() and self._is_program(f"{folder}/{name}")):
                del reasons[name]
            elif name not in contested:
                self._room -= 1
        self.withheld.update(n for n in reasons if not any(self._is_program(f"{at}/{n}") for at in earlier))
        return not contested.isdisjoint(reasons)

    def _is_program(self, path: str) -> bool:
        found = self._host.trace(path)
        return not found.is_dir and found.mode & 0o111 != 0

    def _add_stand_ins(self, index: int, entry: str, real: str, reasons: dict[str, str]) -> str:
        """One script for the folder, and a link to it for each name. Returns the folder of those links."""
        if not reasons:
            return ""
        by_reason: dict[str, list[str]] = {}
        for name, why in reasons.items():
            by_reason.setdefault(why, []).append(shlex.quote(name))
            self._layout.links[f"{TOOLS}/withheld/{index}/{name}"] = f"../{index}.sh"
        cases = "".join(f"({'|'.join(names)}) why={_quoted(why)} ;;\n" for why, names in by_reason.items())
        script = SCRIPT.format(folder=_quoted(entry), again=AGAIN * self._layout.writable(real), cases=cases)
        self._layout.files[f"{TOOLS}/withheld/{index}.sh"] = script.encode()
        return f"{TOOLS}/withheld/{index}"


def _quoted(text: str) -> str:
    """For the shell, and with nothing that a terminal would act on: a run may have chosen a link's target."""
    return shlex.quote(text if text.isprintable() else ascii(text))
