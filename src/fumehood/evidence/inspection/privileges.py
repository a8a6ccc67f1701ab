"""Judges what a process holds or could gain: capabilities, system calls, its label, and secrets."""

import errno
import os
import re
import stat
import struct
from contextlib import suppress

from .finding import ABSENT, CONFINED, EXPOSED, PARTIAL, UNKNOWN, CannotTell, Finding, listed
from .process import SETS, InspectedProcess, attribute, capability_names, read

SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZ)|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|(?<![A-Z])(KEY|PASS|PAT|AUTH|DSN|COOKIE)(?![A-Z])|_PWD"
)
PASSWORD_IN_URL = re.compile(r"://[^/:@\s]{0,256}:[^/@\s]{1,256}@")


def capabilities(process: InspectedProcess) -> Finding:
    sets = {name: process.capabilities(name) for name in SETS}
    if held := sets["permitted"]:
        with suppress(OSError, CannotTell):
            if not process.shares("user"):
                return Finding(PARTIAL, f"Over its own user namespace only, it holds {listed(held)}.", sets)
        return Finding(EXPOSED, f"It holds {listed(held)}.", sets)
    regained = {*sets["bounding"], *sets["inheritable"]}
    if regained and "0" in process.field("NoNewPrivs"):
        how = "by running a set-user-ID program or one with file capabilities, as no_new_privs is off"
        return Finding(EXPOSED, f"It holds none now, but could gain {len(regained)} {how}.", sets)
    why = "no_new_privs keeps it from gaining any" if regained else "all five sets are empty"
    return Finding(CONFINED, f"It holds none, and {why}.", sets)


def executable(process: InspectedProcess) -> Finding:
    path = f"{process.path}/exe"
    about, raw = os.stat(path), attribute(path, "security.capability")
    _, permitted, inheritable, permitted_high, inheritable_high = struct.unpack_from("<5I", raw + bytes(20))
    names = capability_names(permitted | inheritable | (permitted_high | inheritable_high) << 32)
    setuid, setgid = bool(about.st_mode & stat.S_ISUID), bool(about.st_mode & stat.S_ISGID)
    program = os.readlink(path)
    facts = {"path": program, "file_capabilities": names, "setuid": setuid, "setgid": setgid}
    marks = [f"file capabilities ({listed(names)})"] * bool(names)
    marks += [f"set-user-ID {about.st_uid}"] * setuid + [f"set-group-ID {about.st_gid}"] * setgid
    if marks:
        return Finding(EXPOSED, f"{program} is a privileged program: it has {' and '.join(marks)}.", facts)
    return Finding(CONFINED, f"{program} has no file capabilities and no set-ID bits.", facts)


def no_new_privs(process: InspectedProcess) -> Finding:
    if "0" in process.field("NoNewPrivs"):
        return Finding(EXPOSED, "Off: a program such as sudo can raise its privileges.", {"set": False})
    return Finding(CONFINED, "On: no program that it runs can raise its privileges.", {"set": True})


def seccomp(process: InspectedProcess) -> Finding:
    modes = process.field("Seccomp")
    mode = "disabled" if "0" in modes else "filter" if "2" in modes else "strict"
    count = (
        min(map(int, process.field("Seccomp_filters"))) if "Seccomp_filters" in process.threads[0] else None
    )
    filters = "this kernel does not count the filters" if count is None else f"filters: {count}"
    sentence = {
        "disabled": "No filter stands between it and the kernel's system calls.",
        "strict": "Strict mode lets it only read, write and exit.",
        "filter": f"Its system calls are filtered ({filters}). What a filter allows is not visible here.",
    }[mode]
    return Finding(EXPOSED if mode == "disabled" else CONFINED, sentence, {"mode": mode, "filters": count})


def label(process: InspectedProcess) -> Finding:
    text = ""
    for path in ("attr/apparmor/current", "attr/current"):
        try:
            text = text or read(path, process.fd).strip("\0\n")
        except OSError as error:  # EINVAL is how the kernel says that no module labels processes
            if error.errno != errno.EINVAL and (error.errno != errno.ENOENT or path == "attr/current"):
                raise
    return judge_label(text)


def judge_label(text: str) -> Finding:
    facts = {"label": text or None}
    if text.endswith((" (enforce)", " (kill)")):
        return Finding(CONFINED, f"AppArmor holds it to the profile {text}.", facts)
    if text in ("", "kernel") or re.search(
        r"^unconfined$|\((unconfined|complain)\)$|:(unconfined\w*|spc)_t\b", text
    ):
        return Finding(ABSENT, f"Neither AppArmor nor SELinux restricts it (label: {text or 'none'}).", facts)
    with suppress(OSError):
        if text.count(":") >= 2 and read("/sys/fs/selinux/enforce").strip() == "1":
            return Finding(CONFINED, f"SELinux is enforcing, and labels it {text}.", facts)
        if text.count(":") >= 2:
            return Finding(ABSENT, f"SELinux labels it {text}, but is not enforcing.", facts)
    return Finding(UNKNOWN, f"Its label is {text}, but whether that is enforced cannot be read.", facts)


def secret_names(environment: str) -> list[str]:
    pairs = (entry.partition("=") for entry in environment.split("\0"))
    return sorted(
        {
            n
            for n, _, value in pairs
            if value and (SECRET_NAME.search(n.upper()) or PASSWORD_IN_URL.search(value))
        }
    )


def secrets(process: InspectedProcess) -> Finding:
    environment = read("environ", process.fd)
    entries = environment.split("\0")
    # What follows an overwritten part may be the tail of a value, which must not be printed as a name.
    if entries.pop() or not all("=" in entry for entry in entries):
        raise CannotTell("it has overwritten the environment that it started with")
    if names := secret_names(environment):
        sentence = f"These variables look like secrets, though they may hold placeholders: {listed(names)}."
        return Finding(EXPOSED, sentence, {"names": names})
    return Finding(CONFINED, "No variable that it started with looks like a secret.", {"names": []})
