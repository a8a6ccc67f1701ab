"""The archives that `ADD` unpacks. As for Docker, the content tells one, and not the name."""

import bz2
import gzip
import hashlib
import importlib
import lzma
import zlib
from typing import BinaryIO

from fumehood.environment.layers import Draft
from fumehood.environment.steps.selection import MAX_SIZE
from fumehood.errors import PolicyError
from fumehood.model import format_size

PIECE = 1 << 20
TAR_MARK = slice(257, 262)


def unpacked(path: str, draft: Draft) -> bool:
    """False if the file is no tar archive. The confined unpacker reads the archive's entries."""
    from fumehood.environment.unpack import Blob, unpack
    from fumehood.protocols.codings import ZSTD

    zstd = importlib.import_module(ZSTD)
    openers = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open, b"(\xb5/\xfd": zstd.open}
    digest, is_tar = hashlib.sha256(), False
    with open(path, "rb") as file, open(plain := f"{path}.tar", "wb") as out:
        start = file.peek(8)
        stream: BinaryIO = next(
            (opener(file) for mark, opener in openers.items() if start.startswith(mark)), file
        )
        try:
            piece = stream.read(512)
            is_tar = piece[TAR_MARK] == b"ustar"
            while is_tar and piece:
                digest.update(piece)
                out.write(piece)
                if out.tell() > MAX_SIZE:
                    raise PolicyError(
                        f"the archive holds more than {format_size(MAX_SIZE)}", "use a smaller one"
                    )
                piece = stream.read(PIECE)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if getattr(error, "errno", None):
                raise
            if is_tar:
                raise PolicyError(f"the archive is damaged: {error}", "make it again") from None
    if is_tar:
        unpack([Blob(plain, f"sha256:{digest.hexdigest()}")], draft)
    return is_tar
