"""Makes a run's stage from an earlier run's. It keeps the first run's record of how the host stood."""

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.policy import Policy
from fumehood.workspace.files import attributes, durable, nofollow, versions
from fumehood.workspace.files.host import boot_id
from fumehood.workspace.files.tree import FOLDER, closing, is_file, open_file
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging import EARLIER, lineage, records
from fumehood.workspace.staging.changes import Change, ChangeList, StageStart, TrueModes
from fumehood.workspace.staging.clone import Clone, copy_notes
from fumehood.workspace.staging.creation import new_stage, save_start
from fumehood.workspace.staging.indexes import indexes_in, refresh_indexes
from fumehood.workspace.staging.lineage import Author, Lineage
from fumehood.workspace.staging.originals import Detail, Original
from fumehood.workspace.staging.stage import VERSION, Stage, config_base_path, encoded_policy


def signature(change: Change, digest: str, details: Mapping[str, Detail]) -> bytes:
    """Differs once a run has changed what would be applied at the path."""
    after = sorted(details.get(change.path, Detail()).after.items())
    return hashlib.sha256(ascii((change.new and tuple(change.new[:4]), digest, after)).encode()).digest()[:16]


def own_paths(stage: Stage, listing: ChangeList, hashes: Mapping[str, str]) -> set[str]:
    """The changes that the stage's own run made, or changed further."""
    inherited = stage.lineage.inherited if stage.lineage else {}
    return {
        change.path
        for change in listing.changes
        if inherited.get(os.fsencode(change.path))
        != signature(change, hashes.get(change.path, ""), listing.details)
    }


def paths_of(author: Author, changes: Iterable[Change], hashes: Mapping[str, str]) -> set[str]:
    return {
        c.path for c in changes if os.fsencode(c.path) in author.paths or hashes.get(c.path) in author.digests
    }


class Continuation:
    """`earlier` is open and locked. `hashes` are of its changed files."""

    def __init__(self, earlier: Stage, listing: ChangeList, hashes: Mapping[str, str]) -> None:
        self.earlier, self.listing, self.hashes = earlier, listing, dict(hashes)
        self.start = self._start_after_applies()
        if earlier.header.boot not in ("", boot_id()):
            self._check_copies()

    def later_names(self) -> set[str]:
        """What the host has added to the top of the workspace, which an overlay would show."""
        if not self.earlier.header.overlay:
            return set()
        return set(os.listdir(self.earlier.workspace)) - self.start.manifest.keys() - self.start.hidden

    def begin(
        self,
        sandbox_id: str,
        policy: Policy,
        *,
        is_tainted: bool,
        git_controls: Sequence[str],
        configs: Iterable[str],
        unseen: Iterable[str],
        hidden: Iterable[str],
    ) -> None:
        """`configs` are the git config files that get a private copy. `unseen` is from `later_names`.

        `hidden` are those of the first run's hidden paths that are still there to be masked.
        """
        earlier = self.earlier
        authors, previous = self._authors(), self._claim()
        with new_stage(earlier.state, sandbox_id) as folder:
            save_start(folder, self._copy_files(folder), earlier.git_files)
            if earlier.header.overlay:
                self._copy_shield(folder, unseen)
            copy_notes(earlier.folder, folder)
            self._keep_config_bases(folder, configs)
            inherited = {
                os.fsencode(c.path): signature(c, self.hashes.get(c.path, ""), self.listing.details)
                for c in self.listing.changes
            }
            records.save(f"{folder}/{EARLIER}", Lineage(previous, is_tainted, authors, inherited))
            lineage.name_successor(earlier.state, previous, sandbox_id)
            controls = tuple(map(os.fsencode, dict.fromkeys([*earlier.git_controls, *git_controls])))
            header = replace(earlier.header, version=VERSION, policy=encoded_policy(policy), boot=boot_id())
            records.save(f"{folder}/stage", replace(header, git_controls=controls, hidden=tuple(hidden)))

    def _claim(self) -> str:
        """Returns the ID of the stage that the new one takes the place of."""
        self.earlier.retire_earlier()
        return self.earlier.id

    def _start_after_applies(self) -> StageStart:
        """What was applied by path is the host's own now, so a later change to it is judged against that."""
        earlier, start = self.earlier, self.earlier.start
        whole, waiting = earlier.compare(), {change.path for change in self.listing.changes}
        manifest, copies, originals = dict(start.manifest), dict(start.copies), dict(start.originals)
        if lost := waiting.difference(change.path for change in whole.changes):
            raise self._refusal(f"its files no longer show the change to {min(lost)!a}")
        rows = records.load_if_there(f"{earlier.folder}/whole", records.Changes) or []
        applied = {change.path for change in records.changes(rows)}
        for path, detail in self.listing.details.items():  # of what was not copied, which the host may edit
            if path in waiting and path in manifest and path not in originals:
                originals[path] = Original(detail.digest, detail.before)
        for path, _, new in (change for change in whole.changes if change.path not in waiting):
            if path not in applied and (path in copies or path not in manifest):
                raise self._refusal(f"its copy of {path!a} is damaged, or was applied by an earlier release")
            if gitfolder.is_inside(path):
                raise self._refusal("git's own files were applied, and others were not")
            for table in (manifest, copies, originals):
                table.pop(path, None)
            if new and (staged := nofollow.entry(f"{earlier.folder}/files", path)):
                # No file of the host's has this inode, so its content is what is compared.
                manifest[path] = new._replace(identity=(staged.identity[0], 0, *staged.identity[2:]))
                digest = self._hash(earlier.open_new(Change(path, None, new))) if is_file(new) else ""
                originals[path] = Original(digest, whole.details.get(path, Detail()).after)
                copies[path] = staged.identity
        return StageStart(dict(sorted(manifest.items())), copies, start.hidden, originals)

    def _check_copies(self) -> None:
        """Only changed files are flushed, so a power cut can have damaged the others."""
        changed = {change.path for change in self.listing.changes}
        for path, original in self.start.originals.items():
            if not original.digest or path in changed or path not in self.start.copies:
                continue
            is_refreshed = gitfolder.is_inside(path) and gitfolder.INDEX.fullmatch(path.rpartition("/")[2])
            if (
                not is_refreshed
                and self._hash(self.earlier.open_new(Change(path, None, None))) != original.digest
            ):
                raise self._refusal(f"its copy of {path!a} is damaged, perhaps by a power cut")

    def _refusal(self, why: str) -> FumehoodError:
        id = self.earlier.id
        return FumehoodError(
            f"{id} cannot be continued: {why}", f"run `fumehood apply {id}`, and start a new staged run"
        )

    def _authors(self) -> list[Author]:
        """One for each policy, however long the chain is."""
        earlier, changes = self.earlier, self.listing.changes
        shares = {
            author.policy: (author.runs, paths_of(author, changes, self.hashes))
            for author in (earlier.lineage.authors if earlier.lineage else ())
        }
        runs, paths = shares.pop(policy := msgspec.msgpack.encode(earlier.policy), ([], set()))
        shares[policy] = [*runs, earlier.id], paths | own_paths(earlier, self.listing, self.hashes)
        written = {c.path: self.hashes[c.path] for c in changes if c.new and c.new.size}
        return [
            Author(runs, policy, set(map(os.fsencode, paths)), {written[p] for p in written.keys() & paths})
            for policy, (runs, paths) in shares.items()
        ]

    def _copy_files(self, folder: str) -> StageStart:
        earlier = self.earlier
        with (
            closing(os.open(f"{earlier.folder}/files", FOLDER)) as source,
            closing(os.open(f"{folder}/files", FOLDER)) as target,
            nofollow.folder(earlier.workspace) as place,
            nofollow.reopened(place) as host,
        ):
            clone = Clone(source, target, self.start, TrueModes(f"{earlier.folder}/modes").true)
            clone.fill()
            copies, originals = clone.translated()
            git_files = {name: self._indexes(target, name) for name in earlier.git_files}
            for path, (before, after) in refresh_indexes(target, git_files, clone.identities).items():
                if path in self.hashes:
                    self.hashes[path] = self._hash(open_file(target, path))
                elif copies.get(path) == before:
                    copies[path] = after
            clone.finish()
            attributes.write(target, attributes.read(host), os.fstat(host).st_mode & 0o1777)
        return self.start._replace(copies=copies, originals=originals)

    def _indexes(self, top: int, folder: str) -> dict[str, bytes]:
        """A git folder's indexes as the earlier run left them, and what is needed to read them."""
        known = self.earlier.git_files[folder]
        changed = (gitfolder.holding(change.path, (folder,))[1] for change in self.listing.changes)
        return indexes_in(top, folder, {*known, *changed}) | {"config": known.get("config", b"")}

    def _copy_shield(self, folder: str, unseen: Iterable[str]) -> None:
        os.mkdir(f"{folder}/work")
        os.mkdir(shield := f"{folder}/shield", 0o700)
        with (
            suppress(FileNotFoundError),  # the first release made none
            closing(os.open(f"{self.earlier.folder}/shield", FOLDER)) as source,
            closing(os.open(shield, FOLDER)) as target,
        ):
            Clone(source, target, StageStart({}, {}, set(), {}), {}).fill()
        for name in unseen:
            with suppress(FileExistsError):
                os.mknod(f"{shield}/{name}", stat.S_IFCHR, 0)  # a whiteout

    def _keep_config_bases(self, folder: str, configs: Iterable[str]) -> None:
        """A config's changes are keys set on the file as the first run found it."""
        earlier, changed = self.earlier, {change.path for change in self.listing.changes}
        for path in configs:
            name = path.removeprefix(f"{earlier.workspace}/")
            if name not in changed and (found := versions.read(f"{earlier.folder}/files/{name}")):
                durable.write(config_base_path(folder, path), found.content)

    @staticmethod
    def _hash(fd: int) -> str:
        with closing(fd):
            return nofollow.content_hash(fd)
