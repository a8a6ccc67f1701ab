"""The file methods of `AsyncSandbox`."""

import asyncio

from fumehood.api.files import Files
from fumehood.api.parameters import Path


class AsyncFiles:
    @property
    def _box(self) -> Files:
        raise NotImplementedError

    async def read_file(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        """Reads a file with a command's rights, as `Sandbox.read_file` does."""
        return await asyncio.to_thread(self._box.read_file, path, offset=offset, size=size)

    async def write_file(self, path: Path, content: str | bytes) -> None:
        """Writes a file with a command's rights, and makes the folders on the way to it."""
        await asyncio.to_thread(self._box.write_file, path, content)
