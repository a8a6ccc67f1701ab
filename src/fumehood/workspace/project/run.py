"""One sandbox's private copies, from its start to what it leaves for review. It uses no event loop."""

import os
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from hashlib import sha256

from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.evidence.state import cause, stage_path
from fumehood.ipc.plan import CONFIGS, IN_INFO, Plan, Shadow, StandIn
from fumehood.policy import Policy
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import lineage, nearest, parent, within, within_any
from fumehood.workspace.files.versions import Stamp, Version
from fumehood.workspace.files.wording import listed
from fumehood.workspace.git.tracked import GITLINK
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import ParserError, ask
from fumehood.workspace.project import ledger, records
from fumehood.workspace.project.config import ConfigCopy, text_of
from fumehood.workspace.project.copies import MAX_ENTRIES, Baseline, FileCopy, HeldChange
from fumehood.workspace.project.records import RunRecord
from fumehood.workspace.project.sweep import Sweep, is_stock_hook, opened_up
from fumehood.workspace.project.tracked_names import TrackedNames
from fumehood.workspace.project.trust import UNREADABLE, VersionTrust
from fumehood.workspace.sensitive import host_run

CLOCK_REALTIME_COARSE = 5  # the clock that stamps files


def record_of(plan: Plan, policy: Policy, state: str, id: str) -> RunRecord:
    return RunRecord(
        id=id,
        began=time.clock_gettime_ns(CLOCK_REALTIME_COARSE),
        workspace=plan.workspace,
        is_staged=bool(plan.staging),
        project=plan.project,
        mounts={mount.target: mount.kind for mount in plan.mounts if mount.kind not in ("pin", "system")},
        access=plan.git_access(state),
        approvals=policy.approvals,
        audit=policy.audit,
    )


class ProjectRun:
    def __init__(self, state: str, folder: str, record: RunRecord) -> None:
        self.state, self.folder, self.record, self.project = state, folder, record, record.project
        access = record.git_access()
        self.trust = VersionTrust(state, access, self.project, {}, self._note_others_commits)
        self.tracked: TrackedNames | None = None
        if self.project.around:
            self.tracked = TrackedNames(state, access, self.project.around, record.workspace)

    def source(self, path: str) -> str:
        """What is mounted at the path."""
        return f"{self.folder}/{'config' if path == CONFIGS else sha256(path.encode()).hexdigest()[:20]}"

    def begin(self) -> None:
        record, project = self.record, self.project
        for stand_in in project.stand_ins:
            self._make(stand_in)
        for path in project.secrets:
            ledger.add(self.state, "secret", path)
        if CONFIGS in record.mounts:
            os.mkdir(self.source(CONFIGS))
        for shadow in sorted(project.shadows, key=lambda shadow: shadow.kind == "config"):
            record.copies.append(self._copy(shadow))
        with closing(self.trust):
            self.trust.note_branches({repository.common_dir for repository in project.repositories})
        records.save_branches(self.folder, self.trust.branches)
        record.todos = [
            found for folder in project.git_dirs if (found := versions.stamp(f"{folder}/{host_run.TODO}"))
        ]
        if self.tracked:
            self.tracked.update()
            versions.create(
                f"{self.folder}/tracked", Version(0o100600, os.fsencode("\0".join(self.tracked.paths or ())))
            )
        records.save(self.folder, record)

    def _copy(self, shadow: Shadow) -> FileCopy | ConfigCopy:
        place = self.source(shadow.path)
        origin = self._origin(shadow.path)
        if shadow.kind == "config" and self._is_staged(shadow.path) and (start := versions.read(origin)):
            versions.create(f"{place}.start", start)
        # Git follows a symlink before it makes its lock file, so it never renames over the mount.
        if shadow.is_in_info:
            os.symlink(f"info/{IN_INFO}", place)
            place = f"{self.source(parent(shadow.path) + '/info')}/{IN_INFO}"
        elif shadow.kind == "config" and shadow.is_writable:
            os.symlink(f"{CONFIGS}/{os.path.basename(place)}", place)
            place = f"{self.source(CONFIGS)}/{os.path.basename(place)}"
        copy = ConfigCopy(shadow, place) if shadow.kind == "config" else FileCopy(shadow, place)
        if origin == shadow.path:
            copy.make()
        elif isinstance(copy, ConfigCopy):
            from fumehood.workspace.staging.stage import config_base_path

            text, base = text_of(origin), versions.read(config_base_path(self._stage, shadow.path))
            copy.make_from(text, base.content if base else text)
        else:
            copy.shadow = replace(shadow, path=origin)
            copy.make()
            copy.shadow = shadow  # a staged copy never looks at its origin again
        return copy

    @cached_property
    def _stage(self) -> str:
        return stage_path(self.state, self.record.id)

    @cached_property
    def _is_continued(self) -> bool:
        if not self.record.is_staged:
            return False
        from fumehood.workspace.staging import EARLIER  # a supervisor loads that package only for a stage

        return os.path.exists(f"{self._stage}/{EARLIER}")

    def _origin(self, path: str) -> str:
        """What a copy is made from: the host's file, or the one that an earlier staged run left."""
        if not (self._is_continued and self._is_staged(path)):
            return path
        staged = f"{self._stage}/files{path[len(self.record.workspace) :]}"
        return staged if os.path.lexists(staged) else path

    def _make(self, stand_in: StandIn) -> None:
        """Writes one stand-in. Those in a hidden folder share that folder's mount."""
        masked = nearest(stand_in.path, self.record.mounts)
        place = self.source(masked) + stand_in.path[len(masked) :]
        if masked != stand_in.path:
            os.makedirs(parent(place), exist_ok=True)
        if stand_in.mode == GITLINK:
            return os.mkdir(place)
        versions.create(place, Version(stand_in.mode, stand_in.content))
        return os.truncate(place, stand_in.size) if stand_in.size > len(stand_in.content) else None

    @cached_property
    def live_copies(self) -> list[FileCopy | ConfigCopy]:
        return [copy for copy in self.record.copies if not self._is_staged(copy.shadow.path)]

    def follow_host(self) -> None:
        is_changed = False
        for copy in self.live_copies:
            with suppress(*UNREADABLE):  # such as git's lock being taken: the next look tries again
                is_changed |= copy.follow_host()
        if is_changed:
            self.save()

    def save(self) -> None:
        with suppress(OSError):  # only a recovery reads it, and would then ask about too much
            records.save(self.folder, self.record)

    def stamps(self, most: int = MAX_ENTRIES) -> list[dict[str, Stamp]]:
        """Differs once the run has changed a copy."""
        return [copy.stamps(most) for copy in self.live_copies if copy.shadow.is_writable]

    def carry_back(self) -> bool:
        """False if something has to be tried again."""
        self.follow_host()
        is_done = True
        with closing(self.trust):
            for copy in self.live_copies:
                try:
                    if copy.shadow.is_writable:
                        copy.carry_back() if isinstance(copy, ConfigCopy) else copy.carry_back(self._allows)
                except UNREADABLE:
                    is_done = False
        return is_done

    def finish(self, suspects: Mapping[str, Version | None]) -> list[str]:
        """Once every process is gone. Returns what to tell the user. After an error, the record stays.

        `suspects` are files that the run may have written while they had no mask, with what they held before.
        """
        with closing(self.trust):
            return self._finish([HeldChange(path, path, earlier) for path, earlier in suspects.items()])

    def _finish(self, suspects: list[HeldChange]) -> list[str]:
        warnings: list[str] = []
        self.trust.branches = self.trust.branches or records.load_branches(self.folder, self.record)
        git_dirs = set(self.trust.branches)
        for copy in self.record.copies:
            _open_up(copy.place)
        with opened_up(self.project.roots, self.state) as closed:
            warnings += self._hold(suspects)  # in a stage of their own: a copy may change the same file
            self.carry_back()
            held = list(self._waiting(warnings))
            if self.project.roots:
                untouched = {*self.record.todos, *self._host_stamps()}
                sweep = Sweep(self.project, self.state, self._is_live, self._allows, untouched)
                sweep.fill_copied_configs(self.source(CONFIGS))
                held += sweep.findings()
                git_dirs.update(sweep.new_repositories())
            warnings += self._hold(held)
        if closed:
            names = listed([folder[:200] for folder in closed], self.record.workspace)
            warnings.append(
                f"These could not be searched for files that the host runs, so check them: {names}"
            )
        self.trust.note_commits(git_dirs, self.record.began)
        self._note_tracked()
        self._approve_what_is_in_place()
        os.unlink(f"{self.folder}/record")
        return warnings

    def _hold(self, changes: list[HeldChange]) -> list[str]:
        if not changes:
            return []
        from fumehood.workspace.project.held import hold

        record = self.record
        policy = Policy(approvals=record.approvals, audit=record.audit)
        return [hold(self.state, record.id, record.workspace, policy, changes)]

    def _waiting(self, warnings: list[str]) -> Iterator[HeldChange]:
        """The changes to the copies. Those in a staged workspace join its stage."""
        for copy in self.record.copies:
            try:
                found = list(self._changes(copy)) if copy.shadow.is_writable else []
            except (OSError, OverflowError) as error:
                warnings.append(f"The run's changes to {copy.shadow.path} are lost: {cause(error)}")
                continue
            for held in found:
                if not self._is_staged(held.path):
                    yield held
                elif version := versions.read(held.new) if isinstance(held.new, str) else held.new:
                    name = held.path[len(self.record.workspace) :]
                    versions.replace(f"{self._stage}/files{name}", version)
                    if held.base is not None and not self._is_continued:  # which has the first run's
                        from fumehood.workspace.staging.stage import keep_config_base

                        keep_config_base(self.state, self.record.id, held.path, held.base)

    def changes_so_far(self) -> Iterator[HeldChange]:
        """For a look from another process, while the run goes on. It only reads."""
        for copy in self.record.copies:
            with suppress(*UNREADABLE):  # it is being replaced
                for held in self._changes(copy) if copy.shadow.is_writable else ():
                    new = versions.read(held.new) if isinstance(held.new, str) else held.new
                    if new is None or new.is_whole:
                        yield held._replace(new=new)

    def _changes(self, copy: FileCopy | ConfigCopy) -> Iterator[HeldChange]:
        if isinstance(copy, FileCopy):
            for name, version in copy.changes():
                is_as_it_lies = version and name[1:] not in copy.shadow.added
                common = copy.common.get(os.fsencode(name), Baseline())
                new = copy.place + name if is_as_it_lies else version
                yield HeldChange(copy.shadow.path + name, new, is_contested=common.is_contested)
        elif (text := copy.changed_text()) is not None:
            path = copy.shadow.path
            # A staged copy does not follow the host, so its changes are to the file as it was at the start.
            base = versions.read(f"{self.source(path)}.start" if self._is_staged(path) else path)
            base = base or Version(0o100644, b"")
            try:
                if (edited := ask(calls.WithChanges(copy.common, text, base.content))) is not None:
                    yield HeldChange(path, base._replace(content=edited), None, base.content)
            except ParserError:  # `apply` then works out which keys differ from `common`
                yield HeldChange(path, base._replace(content=text), None, copy.common)

    def _allows(self, path: str, version: Version | None) -> bool:
        return (not os.path.lexists(path) and is_stock_hook(path, version)) or self.trust.allows(
            path, version
        )

    def _is_staged(self, path: str) -> bool:
        return self.record.is_staged and within(path, self.record.workspace)

    def _is_live(self, path: str) -> bool:
        mounts, unmasked = self.record.mounts, self.record.unmasked
        bases = (at for at in lineage(path) if at in mounts and not (at in unmasked or self.is_removed(at)))
        return mounts.get(next(bases, "/")) == "write"

    def is_removed(self, path: str) -> bool:
        """Whether the run has removed the file from the host, and with it its mask."""
        copies = (copy for copy in self.record.copies if copy.shadow.path == path)
        return any(isinstance(copy, FileCopy) and copy.is_removed for copy in copies)

    def _host_stamps(self) -> Iterator[Stamp]:
        for copy in self.live_copies:
            if copy.shadow.path not in self.record.unmasked:
                yield from (
                    [copy.host] if isinstance(copy, ConfigCopy) else (c.host for c in copy.common.values())
                )

    def _others_nearby(self) -> list[tuple[str, RunRecord]]:
        roots = self.project.roots
        return [
            (folder, other)
            for folder, other in records.others(self.state, self.record.id)
            if any(within_any(root, roots) for root in other.project.roots)
            or any(within_any(root, other.project.roots) for root in roots)
        ]

    def _note_others_commits(self) -> None:
        for folder, other in self._others_nearby():
            branches = records.load_branches(folder, other)
            if os.path.exists(f"{folder}/record"):  # or it has just finished, and noted them itself
                with closing(VersionTrust(self.state, other.git_access(), other.project, branches)) as trust:
                    trust.note_commits(branches, other.began)

    def _note_tracked(self) -> None:
        if self.tracked and self.project.repositories:
            if self.tracked.paths is None and (known := versions.read(f"{self.folder}/tracked")):
                self.tracked.paths = set(os.fsdecode(known.content).split("\0"))
            with suppress(FumehoodError):  # an index that git cannot read shows nothing
                self.tracked.update()

    def _approve_what_is_in_place(self) -> None:
        """Approves the versions that the host had, unless a running sandbox may have put them there."""
        fresh = {it for it in _in_place(self.record) if not ledger.has(self.state, "approved", *it)}
        for _, other in self._others_nearby() if fresh else ():
            fresh &= _in_place(other)
        for path, digest in fresh:
            ledger.add(self.state, "approved", path, digest)


def _in_place(record: RunRecord) -> set[tuple[str, str]]:
    return {
        (path, common.digest)
        for copy in record.copies
        if isinstance(copy, FileCopy)
        and "/.git/" not in copy.shadow.path
        and copy.shadow.path not in record.unmasked
        for name, common in copy.common.items()
        if common.digest and versions.stamp(path := copy.shadow.path + os.fsdecode(name)) == common.host
    }


def _open_up(path: str) -> None:
    """Gives the owner back the permissions that a run may have taken from its copies."""
    todo = [path]
    for place in todo:
        with suppress(OSError):
            mode = os.lstat(place).st_mode
            needed = 0o700 if stat.S_ISDIR(mode) else 0o400 if stat.S_ISREG(mode) else 0
            if mode & needed != needed:
                os.chmod(place, mode & 0o777 | needed)
            todo += [f"{place}/{name}" for name in os.listdir(place)] if stat.S_ISDIR(mode) else []
