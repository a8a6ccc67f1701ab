"""Which changes pass between the host's git config and a sandbox's copy of it. No I/O."""

from collections.abc import Mapping

from fumehood.workspace.git import MAX_CONFIG, gitkeys
from fumehood.workspace.git.gitconfig import by_key, differences, edit, parse, render

Rewrites = Mapping[str, tuple[str, str]]


def shown(host: bytes, rewrites: Rewrites) -> bytes:
    return render(gitkeys.shown(parse(host), rewrites))


def follow_host(common: bytes, copy: bytes, host: bytes, rewrites: Rewrites) -> tuple[bytes, bytes | None]:
    """The new `common`, and the edited copy. A key that the run has changed too keeps the run's value."""
    settings = gitkeys.shown(parse(host), rewrites)
    theirs, ours = differences(parse(common), settings), differences(parse(common), parse(copy))
    changes = {key: values for key, values in theirs.items() if key not in ours}
    return render(settings), edit(copy, changes) if changes else None


def carry_back(common: bytes, copy: bytes, host: bytes) -> tuple[bytes, bytes | None]:
    """The new `common`, and the host's file with the run's changes to the keys that are allowed there."""
    changes = differences(parse(common), parse(copy))
    remotes = gitkeys.remotes_in(parse(host))
    remotes -= {key[7:].rpartition(".")[0] for key in changes if key.endswith((".url", ".pushurl"))}
    allowed = gitkeys.settable(changes, remotes, is_new=False)
    passing = {key: settings for key, settings in changes.items() if key in allowed}
    return (edit(common, passing), edit(host, passing)) if passing else (common, None)


def with_changes(common: bytes, copy: bytes, base: bytes) -> bytes | None:
    changes = differences(parse(common), parse(copy))
    return edit(base, changes) if changes else None


def judge_new(content: bytes, is_new_repository: bool) -> tuple[bytes, bytes, bool]:
    """See `calls.NewConfig`. The settings are written anew, so that git reads just what was judged."""
    settings = parse(content[:MAX_CONFIG])
    keys = by_key(settings)
    allowed = gitkeys.settable(keys, (), is_new=is_new_repository)
    wider = allowed | {"core.worktree"} if len(keys.get("core.worktree", ())) == 1 else allowed
    harmless, with_worktree = (render(s for s in settings if s.key in kept) for kept in (allowed, wider))
    return harmless, with_worktree, render(settings) == content


def may_hold_secret(config: bytes) -> bool:
    return gitkeys.withholds(config, parse(config[:MAX_CONFIG]))


def is_harmless_change(before: bytes, now: bytes) -> bool:
    """Whether the change is one that a sandbox may make anyway, and leaves nothing else for git to read."""
    old = parse(before)
    changes = differences(old, parse(now))
    is_allowed = gitkeys.settable(changes, gitkeys.remotes_in(old), is_new=False) == set(changes)
    rendered = render(setting for settings in changes.values() for setting in settings)
    return is_allowed and set(now.split(b"\n")) <= {*before.split(b"\n"), *rendered.split(b"\n")}
