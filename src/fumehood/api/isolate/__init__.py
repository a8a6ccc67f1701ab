"""`isolate`: each call of one function runs in a fresh process that can only compute."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, overload

from fumehood.api.isolate import naming
from fumehood.errors import PolicyError

P = ParamSpec("P")
R = TypeVar("R")


@overload
def isolate(
    function: Callable[P, R], /, *, timeout: float | str = ..., memory: int | str = ...
) -> Callable[P, R]: ...
@overload
def isolate(
    *, timeout: float | str = ..., memory: int | str = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def isolate(
    function: Callable[..., object] | None = None,
    /,
    *,
    timeout: float | str = "30s",
    memory: int | str = "512MiB",
) -> Callable[..., object]:
    """Makes each call of a function run in a fresh process, with no files and no network.

    Only plain data goes in and comes back: None, bool, int, float, str, bytes, list, and dict with str
    keys. Whatever goes wrong in a call is raised as a FumehoodError. The limits hold for each call:
    `timeout` is wall time, and `memory` is address space beyond what the imports took.
    """
    if function is None:
        return functools.partial(isolate, timeout=timeout, memory=memory)
    target = naming.checked(function)

    @functools.wraps(target)
    def isolated(*args: object, **kwargs: object) -> object:
        if naming.in_fork_server:
            raise PolicyError(
                "an isolated function was called while its module was imported, or by another one",
                'call it from a function, or under `if __name__ == "__main__":`',
            )
        from fumehood.api.isolate.calls import call

        return call(target, args, kwargs, *limits)

    # A fork server meets this decorator too, as it imports the module. It must stay small, and calls nothing.
    if not naming.in_fork_server:
        from fumehood.api.isolate.calls import parse_limits

        limits = parse_limits(timeout, memory)
    setattr(isolated, naming.MARK, (isolated, target))
    return isolated
