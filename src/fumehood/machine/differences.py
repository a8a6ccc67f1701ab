"""Where `isolation = "landlock"` is weaker than namespaces. The manual has the same list."""

from fumehood.launch.landlocked import SCOPED_ABI

DIFFERENCES = {
    "refused": "any network, publish, hide, protect, watch, staging, limits.scratch, compose, local servers",
    "sockets": "stream socket pairs only: no loopback, and no Unix socket with a name",
    "file_names": "names, sizes, times and link targets of the host's files can be looked up and watched",
    "git_controls": "hooks and settings that the host runs are writable; a change is reported",
    "secret_files": "a project's .env and the like, and credentials in git's config, can be read",
    "own_files": "a grant that holds the state folder, or makes the policy or Fumehood writable, is refused",
    "processes": "the host's process IDs, host name and user names show; /proc/PID and /proc/self are closed",
    "user": "the caller's own uid and groups, even root's; only root can empty the bounding set",
    "scratch": "HOME and TMPDIR are on disk, with no size limit; /tmp, /dev/shm and /workspace are closed",
    "process_limit": "needs a cgroup: without one a stated limit is refused, and there is no default",
    "calls": "no ptrace, System V IPC, extended attributes or new terminals; a process can tune only itself",
    "devices": "a device node under a granted path can be opened, if its mode lets the caller",
    "clean_up": "by two subreapers, not by the kernel: commands live on, confined, if both are killed",
}
UNSCOPED = {
    "signals": f"before Landlock ABI {SCOPED_ABI} the keeper checks each one, which a reused PID could race",
    "clean_up": "by a subreaper, not by the kernel: commands live on, confined, if the keeper is killed",
}


def differences(abi: int) -> dict[str, str]:
    return DIFFERENCES if abi >= SCOPED_ABI else DIFFERENCES | UNSCOPED
