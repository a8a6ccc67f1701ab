"""A stage in a snapshot. Its whole folder is listed, with the record of how the host stood."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fumehood.environment.snapshots.listing import Item, Listing, Tree
from fumehood.environment.snapshots.packs import STAGE, Index, Packs
from fumehood.environment.snapshots.rewriting import Contents, Rewrite
from fumehood.policy import Policy
from fumehood.workspace.files.host import within_any
from fumehood.workspace.files.tree import FOLDER, ancestors, closing, entry_of
from fumehood.workspace.staging import EARLIER, records
from fumehood.workspace.staging.changes import ChangeList, StageStart
from fumehood.workspace.staging.clone import translate
from fumehood.workspace.staging.continuation import Continuation
from fumehood.workspace.staging.indexes import indexes_in, refresh_indexes
from fumehood.workspace.staging.lineage import Lineage
from fumehood.workspace.staging.originals import inode_of
from fumehood.workspace.staging.stage import Stage

T = TypeVar("T")
HEADER = "stage"
LEFT_OUT = ("work",)  # the overlay's own


def beneath(listing: Listing, folder: str) -> Listing:
    prefix = f"{folder}/"
    return {path.removeprefix(prefix): item for path, item in listing.items() if path.startswith(prefix)}


def hosts_files(stage: Stage) -> Listing:
    """What an overlay takes straight from the host, as it stood when the run began."""
    if not stage.header.overlay:
        return {}
    found, copies = Listing(), stage.start.copies
    for path, entry in stage.manifest.items():
        if entry.kind == "dir":
            found[path] = Item(entry.identity[0])
        elif path not in copies and entry.kind != "other":
            mode, inode, size, mtime, _ = entry.identity
            target = os.fsencode(entry.target or "")
            found[path] = Item(mode, size, mtime, inode=inode, target=target, source=stage.workspace)
    return found


def has_same_start(stage: Stage, listing: Listing, packs: Packs) -> bool:
    """Whether a saved stage began from the same files of the host's, and has known no other policy."""

    def load(name: str, shape: type[T]) -> T:
        return msgspec.msgpack.decode(packs.read(listing[name]), type=shape)

    header = load(HEADER, records.Header)
    policies = [bytes(header.policy)]
    policies += [one.policy for one in load(EARLIER, Lineage).authors] if EARLIER in listing else []
    return (
        (header.workspace, header.began, header.overlay)
        == (stage.workspace, stage.began, stage.header.overlay)
        and all(
            _deciding(msgspec.msgpack.decode(one, type=Policy)) == _deciding(stage.policy) for one in policies
        )
        and load("manifest", records.Manifest).entries
        == records.load(f"{stage.folder}/manifest", records.Manifest).entries
    )


def _deciding(policy: Policy) -> Policy:
    """Without what a fork has differently, and `apply` does not ask."""
    files = replace(policy.filesystem, mode=None, staging=None)
    return replace(policy, filesystem=files, network=Policy().network)


def workspace_view(listing: Listing, lower: Listing) -> Listing:
    """The workspace as the sandbox saw it."""
    for layer in (beneath(listing, "shield"), beneath(listing, "files")):
        covered = {path for path, item in layer.items() if item.is_opaque or not item.is_folder}
        lower = {path: item for path, item in lower.items() if covered.isdisjoint((path, *ancestors(path)))}
        lower |= {path: item for path, item in layer.items() if not item.is_whiteout}
    return lower


class SavedStage(Stage):
    """A snapshot's stage, written out as if its run had ended then.

    Its folder has no header, so no other command takes it for a stage.
    """

    def __init__(self, state: str, sandbox_id: str, folder: str, index: Index) -> None:
        self.id, self.state, self.folder = sandbox_id, state, folder
        self._listing = dict(index.trees[STAGE])
        self._listing[f"{HEADER}.saved"] = self._listing.pop(HEADER)
        with ExitStack() as stack:
            tree = stack.enter_context(Tree.at(folder))
            Rewrite(tree, Contents(state, stack), is_layer=True).run({}, self._listing)
            self._adopt(replace(records.load(f"{folder}/{HEADER}.saved", records.Header), boot=""))
            self.start = self._translated(tree, self._without(index.masked))
        self.manifest = dict(self.start.manifest)

    def _without(self, masked: list[str]) -> StageStart:
        """Or what the snapshot has left out would pass for deleted."""
        start = self.start
        manifest = {path: one for path, one in start.manifest.items() if not within_any(path, masked)}
        originals = {path: one for path, one in start.originals.items() if path in manifest}
        return start._replace(manifest=manifest, originals=originals)

    def _translated(self, tree: Tree, start: StageStart) -> StageStart:
        """A stage and git both know unchanged files by their inodes, which are new."""
        identities, inodes = {}, {}
        followed = {one.inode for one in start.originals.values()}
        for path, item in beneath(self._listing, "files").items():
            is_followed = (item.inode, item.generation) in followed and (item.is_file or item.is_folder)
            with closing(tree.open(f"files/{path}", os.O_RDONLY if is_followed else os.O_PATH)) as fd:
                identities[item.identity] = entry_of(os.fstat(fd)).identity
                if is_followed:
                    inodes[item.inode, item.generation] = inode_of(fd)
        copies, originals = translate(start, identities, inodes)
        with closing(tree.open("files", FOLDER)) as files:
            git_files = {name: indexes_in(files, name, self._names_in(name)) for name in self.git_files}
            for path, (before, after) in refresh_indexes(files, git_files, identities).items():
                if copies.get(path) == before:
                    copies[path] = after
        return start._replace(copies=copies, originals=originals)

    def _names_in(self, folder: str) -> Mapping[str, Item]:
        return beneath(self._listing, f"files/{folder}")

    def listing(self) -> ChangeList:
        return self.compare()

    def close_up(self, folder: str) -> None:
        """Takes back the modes that comparing the files has widened, once they are in `folder`."""
        with Tree.at(folder) as tree:
            for path, item in self._listing.items():
                is_closed = (item.is_file and not item.mode & 0o400) or (
                    item.is_folder and ~item.mode & 0o500
                )
                if path == "files" or (is_closed and path.startswith("files/")):
                    tree.widened[path] = item.mode


class Branch(Continuation):
    """Continues a `SavedStage`, and leaves the stage of the sandbox that it was taken from alone."""

    earlier: SavedStage

    def _claim(self) -> str:
        return os.path.basename(self.earlier.folder)

    def _start_after_applies(self) -> StageStart:
        return self.earlier.start  # nothing is applied from a sandbox that runs

    def _copy_files(self, folder: str) -> StageStart:
        """They are a copy already."""
        os.rename(f"{self.earlier.folder}/files", f"{folder}/files")
        self.earlier.close_up(folder)
        return self.start
