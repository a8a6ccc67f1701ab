"""The caller's environment, for commands that a policy has Fumehood run outside the sandbox."""

import os
from collections.abc import Mapping


class Outside(dict[str, str]):
    """Variables, and the folders that the workload can write. Such a command must load nothing from those."""

    def __init__(self, environ: Mapping[str, str], writable: tuple[str, ...] = ()) -> None:
        super().__init__(environ)
        self.writable: tuple[str, ...] = (
            environ.writable if isinstance(environ, Outside) else tuple(path + "/" for path in writable)
        )

    def __repr__(self) -> str:
        return "Outside(...)"

    def is_writable(self, path: str) -> bool:
        return any(f"{form(path)}/".startswith(self.writable) for form in (os.path.abspath, os.path.realpath))

    def variables(self) -> dict[str, str]:
        """Without the parts of PATH, PYTHONPATH, VIRTUAL_ENV and the like that lead to a writable place."""
        kept = {}
        for name, value in self.items():
            parts = [
                part
                for part in value.split(":")
                if not (self.is_writable(part) if part.startswith("/") else name.endswith("PATH"))
            ]
            if parts:
                kept[name] = ":".join(parts)
        return kept

    def place(self, arguments: tuple[str, ...], folder: str) -> tuple[list[str], str]:
        """The arguments and the working folder. That is never a writable one: git and `python -m` obey it."""
        if not self.is_writable(folder):
            return list(arguments), folder
        paths = [os.path.join(folder, word) for word in arguments]
        return [p if os.path.isfile(p) else word for p, word in zip(paths, arguments, strict=True)], "/"
