"""Takes back refs by their values, wherever git keeps them: `git gc` moves loose ones into packed-refs."""

import re
import stat

from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.checkpoint.snapshot import Node, Tree, is_file, is_folder, same
from fumehood.workspace.files.tree import ancestors

PACKED = re.compile(r"^([0-9a-f]{40,64}) (refs/[^\n]+)\n(?:\^[0-9a-f]+\n)?", re.MULTILINE)
VALUE = re.compile(r"[0-9a-f]{40,64}|ref: refs/\S+")
MAX_REF = 4096  # bytes


def text_of(tree: Tree, path: str, limit: int = 1 << 28) -> str:
    return tree.read(path, limit).decode(errors="surrogateescape")


def value_of(tree: Tree, path: str) -> str:
    """Of a loose ref, or of HEAD. A symlink is the old way to write a symbolic ref."""
    node = tree.nodes.get(path)
    if node and stat.S_ISLNK(node.mode):
        return "ref: " + node.target.decode(errors="surrogateescape")
    return text_of(tree, path, MAX_REF).strip()


def is_ref(name: str) -> bool:
    """`name` is a path from the git folder."""
    return name.startswith("refs/") and not name.endswith(".lock")


class Refs:
    """One repository's, in one tree."""

    def __init__(self, tree: Tree, folder: str) -> None:
        self.text = text_of(tree, f"{folder}/packed-refs")
        self.packed = {found[2]: found[1] for found in PACKED.finditer(self.text)}
        self.loose = {
            name: value_of(tree, path)
            for path in tree.beneath(f"{folder}/refs")
            if is_ref(name := path[len(folder) + 1 :])
            and path in tree.nodes
            and not is_folder(tree.nodes[path])
        }
        self.values = self.packed | self.loose

    def differences(self, other: "Refs") -> list[str]:
        return sorted({name for name, _ in self.values.items() ^ other.values.items()})


def write_refs(reversal: Reversal, folder: str, old: Refs, now: Refs, wanted: dict[str, str]) -> None:
    """Gives the refs the `wanted` values, in the very files that held them before where that is possible."""
    packed = _write_packed(reversal, folder, old, now, wanted)
    for name in wanted.keys() | now.loose.keys():
        path, value = f"{folder}/{name}", wanted.get(name)
        is_affected = path in reversal.pending or value != now.values.get(name)
        if value is None:
            reversal.put(path, None)
        elif is_affected and old.loose.get(name) == value:
            reversal.put(path, reversal.before.nodes[path])
        elif is_affected and packed.get(name) == value == old.values.get(name):
            if name in now.loose:
                reversal.put(path, None)
        elif now.loose.get(name, packed.get(name)) != value:
            reversal.put(path, with_content(reversal, None, f"{value}\n", like=f"{folder}/HEAD"))
    # Git cannot have both a and a/b, even if one of them is packed.
    restored = wanted.keys() - now.values.keys()
    for name in wanted if restored else ():
        for above in ancestors(name):
            if above in wanted and (name in restored) != (above in restored):
                reversal.conflicts.add(f"{folder}/{above if name in restored else name}")


def _write_packed(
    reversal: Reversal, folder: str, old: Refs, now: Refs, wanted: dict[str, str]
) -> dict[str, str]:
    """Returns the values that packed-refs will hold."""
    path = f"{folder}/packed-refs"
    goes_back = path in reversal.pending and same(reversal.after.nodes.get(path), reversal.current(path))
    base, node = (old, reversal.before.nodes.get(path)) if goes_back else (now, reversal.current(path))
    text = PACKED.sub(lambda found: found[0] if found[2] in wanted else "", base.text)
    if text != base.text:
        reversal.put(path, with_content(reversal, node, text, like=path))
    elif goes_back:
        reversal.put(path, node)
    return {name: value for name, value in base.packed.items() if name in wanted}


def with_content(reversal: Reversal, node: Node | None, text: str, like: str) -> Node:
    """A file that no snapshot has. Its mode and owner are those of `node`, or else of the file `like`."""
    data = text.encode(errors="surrogateescape")
    models = (node, reversal.before.nodes.get(like), reversal.current(like))
    model = next(filter(is_file, models), None) or Node(stat.S_IFREG | 0o644, 0, 0, 0, 0, -1, -1)
    digest = reversal.now.blobs.add_content(data)
    return Node(model.mode, len(data), 0, 0, 0, model.uid, model.gid, digest, attributes=model.attributes)
