"""bubblewrap, with every namespace and the hardening that its manual recommends.

It leaves policy to its caller. A seccomp filter could also refuse io_uring, keyrings and userfaultfd, and
more binds could protect git's hooks and the folder above a protected file.
"""

import os
from functools import cached_property

from fumehood.apps.probe.adapters.peer import Peer, clean_environment, existing, in_workspace, output_of
from fumehood.apps.probe.runtime import Invocation


class Bwrap(Peer):
    name = "bwrap"
    install = "install your distribution's bubblewrap package, as in: apt install bubblewrap"
    supports = frozenset(
        {"cancel", "read_only", "read", "hide", "protect", "network.disabled", "network.unmanaged"}
    )

    def version(self) -> str:
        return output_of(self.program("bwrap"), "--version").removeprefix("bubblewrap ")

    @cached_property
    def hardened(self) -> list[str]:
        words = [self.program("bwrap"), "--unshare-all", "--die-with-parent", "--new-session"]
        if "--disable-userns" in output_of(words[0], "--help"):  # since 0.8
            words += ["--unshare-user", "--disable-userns"]
        return [*words, "--cap-drop", "ALL"]

    def environment(self, request: Invocation) -> dict[str, str]:
        # Cleaner than --clearenv, after which bubblewrap's own process 1 still shows the old variables.
        return clean_environment(request, "/tmp")

    def command(self, request: Invocation) -> list[str]:
        words = [*self.hardened, *(["--share-net"] if request.network == "unmanaged" else [])]
        for path in existing("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64"):
            is_link = os.path.islink(path)
            words += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind", path, path]
        words += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for path in request.read:
            words += ["--ro-bind", path, path]
        words += ["--ro-bind" if request.read_only else "--bind", request.workspace, request.workspace]
        for path in in_workspace(request, request.protect):  # it refuses one that is missing
            words += ["--ro-bind", path, path]
        for path in existing(*in_workspace(request, request.hide)):
            if os.path.isdir(path):
                words += ["--tmpfs", path, "--remount-ro", path]
            else:
                words += ["--ro-bind", os.devnull, path]
        return [*words, "--remount-ro", "/", "--chdir", request.workspace, "--", *request.argv]
