"""Everything in surface.txt is promised. Taking any of it away fails here, and adding to it does not."""

import argparse
import asyncio
import importlib.util
import inspect
import pkgutil
from contextlib import closing
from pathlib import Path

import pytest

import fumehood
from fumehood.cli.main import COMMANDS

pytestmark = pytest.mark.once
LINES = [line.split(" ", 1) for line in (Path(__file__).parent / "surface.txt").read_text().splitlines()]


@pytest.fixture
def extras(need):
    need(all(map(importlib.util.find_spec, ("ray", "deepagents"))), "the optional extras are not installed")


def promised(kind):
    found = [line[1] for line in LINES if line[0] == kind]
    assert found
    return found


def breaks(old, new):
    """Why a call that suited the function `old` might not suit `new`."""
    then, now = inspect.signature(old).parameters, inspect.signature(new).parameters
    for index, (name, was) in enumerate(then.items()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if all(other.kind != was.kind for other in now.values()):
                yield f"{was} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name].kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            yield f"{name} is passed in another way"
        elif was.kind != was.KEYWORD_ONLY and list(now).index(name) != index:
            yield f"{name} has moved"
        elif was.default is not was.empty and now[name].default != was.default:
            yield f"{name} has another default"
    for name, added in now.items():
        starred = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        if name not in then and added.default is added.empty and not starred:
            yield f"{name} is new and required"


def function(parameters):
    return eval(f"lambda {parameters}: None")


@pytest.mark.parametrize(
    ("parameters", "fits"),
    [
        ("a, b=1, *, c=2", True),
        ("a, b=1, d=0, *more, e=0, c=2", True),
        ("a, b=1", False),
        ("a, d=0, b=1, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b=5, *, c=2", False),
        ("a, b=1, *, c=2, d", False),
    ],
)
def test_the_comparison_passes_additions_and_nothing_else(parameters, fits):
    assert (not list(breaks(function("a, b=1, *, c=2"), function(parameters)))) == fits


def test_names_are_still_exported():
    assert set(promised("export")) <= set(fumehood.__all__)


def test_calls_that_worked_still_work(extras):
    broken = []
    for kind in ("def", "async"):
        for line in promised(kind):
            name, _, parameters = line.removesuffix(")").partition("(")
            now = pkgutil.resolve_name(name)
            broken += [f"{name}: {why}" for why in breaks(function(parameters), now)]
            assert inspect.iscoroutinefunction(now) == (kind == "async"), name
    assert broken == []


def test_classes_keep_their_bases_and_members(extras):
    for name, *bases in map(str.split, promised("class")):
        assert set(bases) <= {base.__name__ for base in pkgutil.resolve_name(name).__mro__}, name
    for name, *members in map(str.split, promised("members")):
        assert set(members) <= {*dir(found := pkgutil.resolve_name(name)), *inspect.get_annotations(found)}, (
            name
        )


def test_objects_keep_their_attributes(extras):
    from fumehood.integrations.deepagents import FumehoodBackend

    async def check():
        async with fumehood.AsyncSandbox() as box:
            with fumehood.Guard(fumehood.Policy()) as guard, closing(FumehoodBackend()) as backend:
                processes = await box.start("true"), backend.sandbox.start("true")
                objects = box, guard, backend, backend.sandbox, *processes, fumehood.FumehoodError("cause")
                found = {type(one).__name__: set(dir(one)) for one in objects}
        for name, *attributes in map(str.split, promised("attributes")):
            assert set(attributes) <= found[name], name

    asyncio.run(check())


def words_of(command):
    """Each flag, with `=` if it takes a value, and each fixed choice."""
    parser = argparse.ArgumentParser(add_help=False)
    getattr(importlib.import_module(f"fumehood.cli.{COMMANDS[command][0]}"), f"{command}_arguments")(parser)
    for action in parser._actions:
        for flag in action.option_strings if action.help != argparse.SUPPRESS else ():
            yield flag if action.nargs == 0 else f"{flag}="
            yield from (f"{flag}={choice}" for choice in action.choices or ())


def test_commands_keep_their_flags():
    for command, *words in map(str.split, promised("command")):
        assert set(words) <= set(words_of(command)), command


def routes():
    """Each route, with the fields of its body and query."""
    from fumehood.apps.service.routes import OPERATIONS

    return {
        f"{route.method}:{route.path}": [
            name
            for part in (route.body, route.query)
            for name in getattr(part, "__struct_encode_fields__", ())
        ]
        for route in OPERATIONS
    }


def test_the_service_keeps_its_routes():
    now = routes()
    for route, *fields in map(str.split, promised("route")):
        assert set(fields) <= set(now[route]), route


def test_the_mcp_server_keeps_its_tools():
    from fumehood.integrations.mcp_server import TOOLS

    assert set(promised("tool")) <= set(TOOLS)
