"""Habits of the source that no single module's tests would catch."""

import ast
import re
from pathlib import Path

import fumehood

SOURCE = Path(fumehood.__file__).parent


def test_every_possessive_group_ends_in_a_failing_branch():
    """Before Python 3.11.5, such a group keeps what its last, failed turn consumed. `|(?!)` prevents that."""
    unguarded = re.compile(r"(?<!\|\(\?!\))\)[*+?]\+")
    assert unguarded.search("(?:ab)*+") and not unguarded.search("(?:ab|(?!))*+")
    files = SOURCE.rglob("*.py")
    assert [path.name for path in files if unguarded.search(path.read_text())] == []


def test_no_message_suggests_installing_fumehood_by_name():
    """An index has no such package, or someone else's. `errors.install_command` gives what works."""
    by_name = re.compile(
        r"fumehood\[|\b(pip3?|pipx|uv|uvx)\b.*\b(install|add|run)\s+(-\S+\s+)*['\"]?(fumehood\b|\.\[)", re.I
    )
    for bad in (
        "'fumehood[aws]'",
        "pip install -U fumehood",
        "uv tool install fumehood",
        "pip install '.[a]'",
    ):
        assert by_name.search(bad)
    files = [path for path in SOURCE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert [path.name for path in files if by_name.search(path.read_text())] == []


def private_names(tree):
    """The underscore names that a module's classes define."""
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(owner):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or is_stored:
                name = getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", "")
                if re.fullmatch(r"_[a-z]\w*", name):
                    yield name


def intrusions(tree, classes, names):
    """Uses of the names on another object, and subclasses, which would reach them through `self`."""
    names = names - set(private_names(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from {ast.unparse(base).rpartition(".")[2] for base in node.bases} & classes
        elif isinstance(node, ast.Attribute) and node.attr in names:
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr"):
            yield from {getattr(node.args[1], "value", None)} & names


def test_nothing_outside_api_touches_a_private_name_of_its_classes():
    api = [ast.parse(path.read_bytes()) for path in SOURCE.glob("api/**/*.py")]
    names = {name for tree in api for name in private_names(tree)}
    found = (node for tree in api for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    classes = {node.name for node in found if any(private_names(node))}
    bad = "class Mine(fumehood.Sandbox): pass\nprocess._control('cancel')\ngetattr(handle, '_closer')"
    assert sorted(intrusions(ast.parse(bad), classes, names)) == ["Sandbox", "_closer", "_control"]
    above = ("cli", "apps", "fleet", "integrations", "pool")  # the layers let no other package import api
    for path in (path for package in above for path in (SOURCE / package).rglob("*.py")):
        assert list(intrusions(ast.parse(path.read_bytes()), classes, names)) == [], path
