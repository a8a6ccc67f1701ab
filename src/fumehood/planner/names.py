"""The names of the user and the host inside. They tell nothing of the real ones unless a policy says so."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from fumehood.ipc.plan import Plan
from fumehood.planner.system import USER

ACCOUNT = r"\w[\w.@$\\-]{0,127}"  # with the forms that directory services use


def with_names(plan: Plan, named: Mapping[str, str], environ: Mapping[str, str]) -> Plan:
    """`named` are the variables that the policy passes or sets."""
    if not plan.has_namespaces:  # then they are the host's anyway
        return plan
    if (user := named.get("USER")) and not plan.image:  # whose accounts are its own
        plan = _with_user(plan, user, is_caller=user == environ.get("USER"))
    # Only the real one, as servers take this variable for the address to listen on.
    if (name := named.get("HOSTNAME", "")) == os.uname().nodename and re.fullmatch(r"[\w.-]+", name):
        hosts = dict(plan.files).get("/etc/hosts", b"") + f"127.0.1.1 {name}\n".encode()
        files = {"/etc/hosts": hosts, "/etc/hostname": f"{name}\n".encode()}
        plan = replace(_with_files(plan, files), hostname=name)
    return plan


def _with_user(plan: Plan, user: str, is_caller: bool) -> Plan:
    if not re.fullmatch(ACCOUNT, user):
        return replace(plan, notes=(*plan.notes, "USER is not a valid name, so the account keeps its own."))
    group = _callers_group() if is_caller else ""
    names = {"/etc/passwd": user, "/etc/group": group if re.fullmatch(ACCOUNT, group) else user}
    files = {
        path: names[path].encode() + old.removeprefix(USER.encode())
        for path, old in plan.files
        if path in names
    }
    return replace(_with_files(plan, files), env=plan.env | {b"LOGNAME": os.fsencode(user)})


def _callers_group() -> str:
    import grp

    try:
        return grp.getgrgid(os.getegid()).gr_name
    except KeyError:
        return ""


def _with_files(plan: Plan, contents: dict[str, bytes]) -> Plan:
    """A file that the policy grants from the host is not among the plan's, and stays the host's."""
    return replace(plan, files=tuple((path, contents.get(path, old)) for path, old in plan.files))
