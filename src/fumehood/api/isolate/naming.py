"""A function travels as its name: the caller checks the name, and the fork server imports it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from fumehood.errors import PolicyError

MARK = "_fumehood_isolated"  # on a wrapper: itself, and the function that it isolates
SCRIPT = "__isolated_main__"  # a script's `__name__` in the fork server
TOP_LEVEL = "define it with `def` at the top level of a module, and pass what it needs as arguments"
_SUSPENDS = 0x20 | 0x80 | 0x200  # the code flags of a generator, a coroutine and an async generator

in_fork_server = False


def checked(function: Any) -> Callable[..., object]:
    """Refuses, at decoration time, a function that could not be imported or return plain data."""
    wrapper, inner = getattr(function, MARK, (None, None))
    if wrapper is function and inner:  # isolated already, and now given other limits
        function = inner
    name = getattr(function, "__qualname__", None)
    if not callable(function) or not name or not getattr(function, "__module__", None):
        message = f"cannot isolate a value of type {type(function).__name__}: it is not a module's function"
        raise PolicyError(message, TOP_LEVEL + "; give limits by keyword")
    if "<" in name:
        raise PolicyError(f"cannot isolate {name}: a lambda or a closure cannot be imported", TOP_LEVEL)
    if hasattr(function, "__code__") and function.__code__.co_flags & _SUSPENDS:
        raise PolicyError(
            f"cannot isolate {name}: a generator or a coroutine is not plain data",
            "isolate an ordinary function; from async code, call it with asyncio.to_thread",
        )
    return function  # type: ignore[no-any-return]


def find(module: object, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return getattr(found, MARK, (None, found))[1]


def locate(function: Callable[..., object]) -> tuple[str, str, str]:
    """The module's name, file and package. Refuses a function that its name does not lead back to."""
    name, module = function.__qualname__, sys.modules.get(function.__module__)
    if module is None or find(module, name) != function:
        raise PolicyError(f"cannot isolate {name}: {function.__module__}.{name} is something else", TOP_LEVEL)
    file = getattr(module, "__file__", None) or ""
    if function.__module__ == "__main__" and not os.path.isfile(file):
        raise PolicyError(
            f"cannot isolate {name}: it was not defined in a file", "move it to a module, and import that"
        )
    # multiprocessing gives a script this name in its children.
    module_name = "__main__" if function.__module__ == "__mp_main__" else function.__module__
    return module_name, file and os.path.abspath(file), module.__package__ or ""


def load(name: str, file: str, package: str) -> ModuleType:
    """In the fork server: the same module, from the same file."""
    if name == "__main__":
        require_main_guard(file)
        name = f"{package}.{SCRIPT}" if package else SCRIPT
    else:
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError:
            spec = None
        if not file or (spec and spec.origin in (file, "frozen")):
            return importlib.import_module(name)
    # A script, or a module that the caller loaded by its path.
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, file))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not `exec_module`, which would leave a cache beside a script.
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec"), vars(module))
    return module


def require_main_guard(file: str) -> None:
    """Without one, importing a script would do all its work a second time."""
    import ast

    with open(file, "rb") as source:
        tests = {ast.unparse(s.test) for s in ast.parse(source.read()).body if isinstance(s, ast.If)}
    if not tests & {"__name__ == '__main__'", "'__main__' == __name__"}:
        raise PolicyError(
            'the script has no `if __name__ == "__main__":`, so importing it would run it again',
            "put the script's work under that line, or move the function to a module",
        )
