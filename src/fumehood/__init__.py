"""Fumehood: a Linux sandbox for AI agents."""

# The launcher imports this package too, and must stay small: so the public names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.async_sandbox import AsyncProcess, AsyncSandbox
    from fumehood.errors import (
        ConflictError,
        DeniedError,
        FumehoodError,
        PolicyError,
        SetupError,
        UnsupportedError,
    )
    from fumehood.guard import Guard
    from fumehood.isolation import isolate
    from fumehood.model import Result
    from fumehood.policy import Policy
    from fumehood.pool import Pool
    from fumehood.process import Process
    from fumehood.sandbox import Sandbox, run
    from fumehood.screening import screen
    from fumehood.store import Store

__version__ = "0.1.0"
__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "ConflictError",
    "DeniedError",
    "FumehoodError",
    "Guard",
    "Policy",
    "PolicyError",
    "Pool",
    "Process",
    "Result",
    "Sandbox",
    "SetupError",
    "Store",
    "UnsupportedError",
    "isolate",
    "run",
    "screen",
]

_MODULES = {
    "AsyncProcess": "async_sandbox",
    "AsyncSandbox": "async_sandbox",
    "Guard": "guard",
    "Policy": "policy",
    "Pool": "pool",
    "Process": "process",
    "Result": "model",
    "Sandbox": "sandbox",
    "Store": "store",
    "isolate": "isolation",
    "run": "sandbox",
    "screen": "screening",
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
