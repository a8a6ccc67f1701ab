"""What the latest scan of a workspace saw, so that the next reads only the files that have changed."""

import hashlib
import os
from contextlib import suppress

import msgspec

from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.snapshot import Listing, load_listing
from fumehood.workspace.files.host import boot_id
from fumehood.workspace.files.versions import is_racy


class Cached(msgspec.Struct, array_like=True, gc=False):
    signature: bytes  # of the folder's entries as `stat` showed them; empty if that proves nothing
    listing: str
    scanned: int  # when the scan began that made the listing


class Cache(msgspec.Struct):
    boot: str = ""
    folders: dict[bytes, Cached] = {}
    ignored: list[bytes] = []  # the folders and large files that git ignored

    def files(self, blobs: Blobs, folder: bytes) -> Listing:
        """The stored files whose identity, if it is unchanged, proves that their content is too."""
        if not (cached := self.folders.get(folder)):
            return {}
        try:
            listing = load_listing(blobs, cached.listing)
        except (FileNotFoundError, ValueError):
            return {}
        return {
            name: node
            for name, node in listing.items()
            if node.digest and not is_racy(node.ctime, cached.scanned) and blobs.has(node.digest, node.size)
        }


def name_for(scope: Scope) -> str:
    return hashlib.sha256(b"\0".join(scope.roots)).hexdigest()


def load(blobs: Blobs, name: str) -> Cache:
    """After a reboot no folder is taken on trust, as a power cut may have lost blobs."""
    boot = boot_id() or os.urandom(16).hex()  # with no ID, any run may be the first since a reboot
    cache = Cache(boot)
    with suppress(FileNotFoundError, msgspec.DecodeError), open(f"{blobs.folder}/cache/{name}", "rb") as file:
        cache = msgspec.msgpack.decode(file.read(), type=Cache)
    if cache.boot != boot:
        for cached in cache.folders.values():
            cached.signature = b""
    return Cache(boot, cache.folders, cache.ignored)


def save(blobs: Blobs, name: str, cache: Cache) -> None:
    blobs.replace(f"cache/{name}", msgspec.msgpack.encode(cache))
