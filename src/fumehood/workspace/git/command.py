"""Runs git's read-only plumbing on the host, in a repository that a workload may have written.

Only for commands that run no hook, filter, pager or editor, such as ls-files, cat-file, rev-list and
diff-tree. What those could still start, a file system monitor or a lazy fetch, is switched off.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from fumehood.errors import SetupError
from fumehood.workspace.files.host import within_any

TIMEOUT_SECONDS = 120  # a named pipe in the place of a git file would hold git up for good
SETTINGS = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "core.commitGraph=false")
PASSED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
FIXED = {
    "GIT_ALLOW_PROTOCOL": "none",  # unlike protocol.allow, no setting overrides it
    "GIT_GRAFT_FILE": os.devnull,
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}


class Git:
    """`untrusted` is where a workload can write: no program from there is run.

    `prepare` runs in git's process, before git does. Only a single-threaded caller may give one.
    """

    def __init__(
        self,
        untrusted: Sequence[str],
        environ: Mapping[str, str] = os.environ,
        prepare: Callable[[], object] | None = None,
    ) -> None:
        self._prepare = prepare
        self._untrusted, self._search = tuple(untrusted), environ.get("PATH", "")
        self.env = {name: environ[name] for name in PASSED if name in environ} | FIXED | {"PATH": os.defpath}

    @cached_property
    def program(self) -> str | None:
        for folder in (*self._search.split(":"), *os.defpath.split(":")):
            path = f"{folder}/git"
            is_program = path.startswith("/") and folder and os.path.isfile(path) and os.access(path, os.X_OK)
            forms = (os.path.abspath, os.path.realpath)
            if is_program and not any(within_any(form(path), self._untrusted) for form in forms):
                return path
        return None

    def command(self, git_dir: str, top: str | None, *arguments: str) -> list[str]:
        """The git folder is named, so that git does not look for one."""
        if self.program is None:
            raise SetupError("git is not installed outside the workspace", "install git")
        place = ["-C", top, "--work-tree", top] if top else ["-C", "/"]
        settings = [word for setting in SETTINGS for word in ("-c", setting)]
        return [self.program, "--no-pager", *settings, *place, "--git-dir", git_dir, *arguments]

    def run(
        self,
        git_dir: str,
        top: str | None,
        *arguments: str,
        input: bytes = b"",
        index: str = "",
        objects: str = "",
    ) -> bytes:
        """`index` and `objects` are a file and a folder to use in place of the repository's own."""
        import subprocess

        instead = {"GIT_INDEX_FILE": index, "GIT_OBJECT_DIRECTORY": objects}
        try:
            done = subprocess.run(
                self.command(git_dir, top, *arguments),
                input=input,
                capture_output=True,
                env=self.env | {name: path for name, path in instead.items() if path},
                preexec_fn=self._prepare,
                timeout=TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return done.stdout
            problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise SetupError(f"`git {arguments[0]}` failed in {git_dir}: {problem}", "repair the repository")
