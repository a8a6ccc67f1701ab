"""A private /run, with the empty folders that the host's packages have made there at each boot."""

import re

from fumehood.ipc.plan import Mount
from fumehood.planner.layout import Layout
from fumehood.workspace.files.host import Host, within, within_any

TMPFILES = "/usr/lib/tmpfiles.d"  # the packages' own; the administrator's are in /etc
MAX_FOLDERS = 256
FOLDER = re.compile(rb"(?m)^[dD]!?[ \t]+(?:/var)?(/run(?:/\w[\w.-]{0,63}){1,4})/?(?:\s|$)")
# Programs take these as a sign that a service runs, and then fail to reach it.
SIGNS_OF_SERVICES = ("/run/systemd", "/run/udev", "/run/log", "/run/shm")
WHY = "sockets and locks"


def expected_folders(host: Host) -> list[str]:
    folders = {"/run/lock"}
    for entry in host.entries(host.trace(TMPFILES).real, 4 * MAX_FOLDERS):
        if entry.name.endswith(".conf"):
            # The plan cache need not check each file: an upgrade changes the folder's time.
            folders.update(path.decode() for path in FOLDER.findall(Host().read(entry.path)))
    return sorted(path for path in folders if not within_any(path, SIGNS_OF_SERVICES))[:MAX_FOLDERS]


def add_run(host: Host, layout: Layout, uid: int) -> None:
    folders = [*host.cached(expected_folders), f"/run/user/{uid}"]
    granted = [target for target in layout.mounts if within(target, "/run")]
    taken = [*granted, *(link for link in layout.links if within(link, "/run"))]
    free = [path for path in folders if not within_any(path, taken)]
    if not granted:
        layout.mounts["/run"] = Mount("scratch", "/run", why=WHY)
        layout.files.update({f"{path}/": b"" for path in free})
        return
    # Landlock's rule for a scratch folder would reach the host's pipes and sockets in a grant beneath it.
    for path in free:
        if not any(within(place, path) for place in taken):
            layout.mounts[path] = Mount("scratch", path, why=WHY)
