"""`include`: the files and presets that a policy is made of, in the order in which they are read."""

import os
from collections.abc import Iterator, Mapping

from fumehood.errors import FumehoodError, PolicyError
from fumehood.policy.document import Document, Part
from fumehood.policy.reader import ListOf, Reader, path
from fumehood.policy.services import anchor

MAX_DEPTH = 8
MAX_PARTS = 64


def file_part(name: str | os.PathLike[str]) -> Part:
    document = Document(name)
    return Part(document.data, document.locate, os.path.dirname(document.path), document.path)


def parts(part: Part, seen: set[str], above: tuple[str, ...] = ()) -> Iterator[Part]:
    """What a part includes, then the part itself, so that its single values win. Each comes once."""
    if not isinstance(part.data, Mapping) or "include" not in part.data:
        yield part
        return
    above = (*above, os.path.realpath(part.source) if part.source else "")
    entries = Reader(ListOf(path), part.locate, at=("include",)).read(part.data["include"], ())
    for entry in entries:
        try:
            inner = _open(entry, part.folder, seen, above)
        except FumehoodError as error:
            raise error.within(part.locate(("include",)) + "include") from None
        if inner:
            yield from parts(inner, seen, above)
    yield part._replace(data={key: value for key, value in part.data.items() if key != "include"})


def _open(entry: str, folder: str, seen: set[str], above: tuple[str, ...]) -> Part | None:
    is_preset = entry.startswith("preset:")
    identity = entry if is_preset else os.path.realpath(anchor(entry, folder))
    if identity in above:
        raise PolicyError(f"{identity!r} includes itself", "remove one include from the circle")
    if identity in seen:
        return None
    seen.add(identity)
    if len(above) > MAX_DEPTH or len(seen) > MAX_PARTS:
        raise PolicyError(f"more than {MAX_PARTS} includes, or {MAX_DEPTH} levels of them", "join some files")
    if not is_preset:
        return file_part(anchor(entry, folder))
    from fumehood.policy.presets import preset

    return preset(entry.removeprefix("preset:"))
