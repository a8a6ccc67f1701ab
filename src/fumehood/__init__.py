"""Fumehood: a Linux sandbox for AI agents."""

# The launcher imports this package too, and must stay small: so the public names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.api.async_sandbox import AsyncProcess, AsyncSandbox
    from fumehood.api.file_records import FileInfo, IncompleteError, Transfer
    from fumehood.api.guard import Guard
    from fumehood.api.isolate import isolate
    from fumehood.api.process import Process
    from fumehood.api.sandbox import Sandbox, run
    from fumehood.api.screening import screen
    from fumehood.api.snapshots import Snapshot
    from fumehood.api.store import Store
    from fumehood.errors import (
        ConflictError,
        DeniedError,
        FumehoodError,
        PolicyError,
        SetupError,
        UnsupportedError,
    )
    from fumehood.model import Result
    from fumehood.policy import Policy
    from fumehood.pool import Pool

__version__ = "0.1.0"
__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "ConflictError",
    "DeniedError",
    "FileInfo",
    "FumehoodError",
    "Guard",
    "IncompleteError",
    "Policy",
    "PolicyError",
    "Pool",
    "Process",
    "Result",
    "Sandbox",
    "SetupError",
    "Snapshot",
    "Store",
    "Transfer",
    "UnsupportedError",
    "isolate",
    "run",
    "screen",
]

_MODULES = {
    "AsyncProcess": "api.async_sandbox",
    "AsyncSandbox": "api.async_sandbox",
    "FileInfo": "api.file_records",
    "Guard": "api.guard",
    "IncompleteError": "api.file_records",
    "Policy": "policy",
    "Pool": "pool",
    "Process": "api.process",
    "Result": "model",
    "Sandbox": "api.sandbox",
    "Snapshot": "api.snapshots",
    "Store": "api.store",
    "Transfer": "api.file_records",
    "isolate": "api.isolate",
    "run": "api.sandbox",
    "screen": "api.screening",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'fumehood' has no attribute {name!r}")
        module = __import__("fumehood." + _MODULES.get(name, "errors"), fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value
