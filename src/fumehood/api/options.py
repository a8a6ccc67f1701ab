"""The options of one command. They are declared here, and every `run` and `start` takes them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, cast

from fumehood.api.parameters import Duration, Path, as_bytes, as_environment, encode
from fumehood.policy.units import parse_duration

Function = TypeVar("Function", bound=Callable[..., Any])
CO_COROUTINE = 0x80


class RunOptions(TypedDict, total=False):
    """Each is None by default."""

    timeout: Duration | None  # replaces the policy's
    input: str | bytes | None
    env: Mapping[str, str] | None  # added for this command only
    cwd: Path | None  # inside, from the workspace


RUN_OPTIONS = tuple(RunOptions.__annotations__)


def as_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, checked, as data that can be sent to another process."""
    timeout, input, env, cwd = map(options.get, RUN_OPTIONS)
    return {
        "timeout": None if timeout is None else parse_duration(timeout),
        "input": None if input is None else as_bytes(input, "input"),
        "env": as_environment(env) if env else {},
        "cwd": encode(cwd, "a path") if cwd else None,
    }


def takes_run_options(function: Function) -> Function:
    """Makes `**options: Unpack[RunOptions]` hold at run time too.

    An unknown keyword is a TypeError, and `help` and `inspect.signature` list each option.
    """
    code = function.__code__
    known = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *RUN_OPTIONS}

    def checked(*args: Any, **keywords: Any) -> Any:
        if unknown := keywords.keys() - known:
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {min(unknown)!r}")
        return function(*args, **keywords)

    async def checked_async(*args: Any, **keywords: Any) -> Any:
        return await checked(*args, **keywords)

    wrapper = functools.wraps(function)(checked_async if code.co_flags & CO_COROUTINE else checked)
    wrapper.__wrapped__ = LazySignature(function)
    return cast(Function, wrapper)


class LazySignature:
    """`inspect.signature` follows `__wrapped__` to this, so the slow import of `inspect` waits until then."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*args, **keywords)

    @property
    def __signature__(self) -> object:
        from inspect import Parameter, signature

        declared = signature(self.__wrapped__)
        options = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in RunOptions.__annotations__.items()
        ]
        *own, _ = declared.parameters.values()
        positional = sum(parameter.kind is not Parameter.KEYWORD_ONLY for parameter in own)
        return declared.replace(parameters=[*own[:positional], *options, *own[positional:]])
