"""The README and the manual stay true: their examples load, parse and run, and what they cite exists."""

import ast
import builtins
import importlib
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from functools import cache
from inspect import CO_COROUTINE
from pathlib import Path
from urllib.parse import unquote

import pytest

from fumehood import FumehoodError, Policy
from fumehood.apps.compose import file as compose_file
from fumehood.cli import main

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
TAKEN_AS_IMPORTED = ("asyncio", "fumehood")
OTHER_PROGRAMS_TABLES = {"mcp_servers"}  # an MCP client's settings

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(*languages):
    """Each block of these languages, named by its page and line."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if fence[2] in languages:
                line = text.count("\n", 0, fence.start()) + 1
                found.append(pytest.param(textwrap.dedent(fence[3]), id=f"{page.name}:{line}"))
    return found


def prose(page):
    return FENCE.sub("", page.read_text())


def stub_policies(block, folder):
    """An empty file is a policy with all the defaults."""
    for name in re.findall(r'"([\w-]+\.toml)"', block):
        (folder / name).touch()


@pytest.mark.parametrize("block", blocks("toml"))
def test_each_policy_loads(block, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://index.test/simple")  # so that its preset needs no pip
    block = re.sub(r'"/[\w/-]+/([\w-]+\.toml)"', r'"\1"', block)
    stub_policies(block, tmp_path)
    (path := tmp_path / "example").write_text(block)
    tables = tomllib.loads(block).keys()
    if "compartments" in tables:
        for workspace in re.findall(r'^workspace = "([\w-]+)"', block, re.M):
            (tmp_path / workspace).mkdir()
        assert compose_file.load(str(path)).compartments
    elif not tables <= OTHER_PROGRAMS_TABLES:
        assert Policy.load(path).digest() != Policy().digest()


def is_self_contained(block):
    """Whether it needs no name, and no package, beyond Python's and Fumehood's."""
    used, known, packages = set(), {*dir(builtins), *TAKEN_AS_IMPORTED}, set()
    for node in ast.walk(ast.parse(block)):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                used.add(name)
            case ast.FunctionDef(name=name) if name.startswith("test_"):
                return False  # it needs fixtures
            case ast.Name(id=name) | ast.arg(arg=name) | ast.ExceptHandler(name=name):
                known.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                known.add(name)
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                known.update(alias.asname or alias.name.partition(".")[0] for alias in names)
                packages.update(getattr(node, "module", alias.name).partition(".")[0] for alias in names)
    return used <= known and packages <= {*sys.stdlib_module_names, "fumehood"}


@pytest.mark.parametrize("block", blocks("python"))
def test_each_python_example_compiles_and_runs_if_it_is_self_contained(block, workspace, patience):
    code = compile(block, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if not is_self_contained(block):
        return
    if code.co_flags & CO_COROUTINE:
        block = f"async def main():\n{textwrap.indent(block, '    ')}\nasyncio.run(main())\n"
    stub_policies(block, workspace)
    (workspace / "repo").mkdir()
    (workspace / "example.py").write_text(f"import {', '.join(TAKEN_AS_IMPORTED)}\n{block}")
    done = subprocess.run(
        [sys.executable, "example.py"],
        cwd=workspace,
        input="",
        capture_output=True,
        text=True,
        timeout=60 * patience,
    )
    assert done.returncode == 0, done.stderr


def command_lines(script):
    """The arguments of each `fumehood` in it, without redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"\bfumehood ", line):
            continue
        lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if word in ("<", ">", ">>", ">&"):
                next(lexer)
            elif word in ("|", "||", "&", "&&", ";", "(", ")"):
                commands.append([])
            elif commands[-1] or not re.match(r"\w+=", word):
                commands[-1].append(word)
        yield from (words[1:] for words in commands if words[:1] == ["fumehood"])


@pytest.fixture
def parse(monkeypatch):
    """The real command line, up to the point where the subcommand would act."""
    for name, (module, _) in main.COMMANDS.items():
        monkeypatch.setattr(importlib.import_module(f"fumehood.cli.{module}"), name, lambda args: 0)
    return main.dispatch


@pytest.mark.parametrize("block", blocks("sh", "bash", "shell", "console"))
def test_each_command_line_parses(block, parse):
    for arguments in command_lines(block):
        assert parse(arguments) == 0


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@each_page
def test_each_link_leads_somewhere(page):
    assert list(broken_links(page)) == []


@cache
def names_of_tests():
    """By file. A quoted name counts too: it selects a test of another project's suite."""
    return {
        path: {path.stem, *re.findall(r'(?:def |")(test_\w+)', path.read_text())}
        for path in (ROOT / "tests").rglob("*.py")
        if path != Path(__file__)
    }


def missing_tests(page):
    text = page.read_text()
    for path, name in re.findall(r"(?<![\w/-])(tests/[\w/.*-]*[\w/*])(?:::(\w+))?", text):
        pattern = re.sub(r"\b[A-Z]+\b", "*", path.rstrip("/"))  # capitals stand for any name
        if not any(ROOT.glob(pattern)) or (name and name not in names_of_tests().get(ROOT / path, ())):
            yield f"{path}::{name}" if name else path
    known = set().union(*names_of_tests().values())
    yield from (name for name in re.findall(r"(?<![\w/:])test_\w+", prose(page)) if name not in known)


@each_page
def test_each_cited_test_exists(page):
    assert list(missing_tests(page)) == []


def test_the_checks_notice_what_is_wrong(tmp_path, parse):
    (page := tmp_path / "page.md").write_text(
        "# A `title`\n[a](#a-title) [b](#other) [c](gone.md) `tests/conftest.py` `tests/gone.py` `test_gone`"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    assert list(missing_tests(page)) == ["tests/gone.py", "test_gone"]
    good, bad = command_lines("fumehood ls > out && A=1 fumehood run \\\n --memroy=1G -- true  # why")
    assert parse(good) == 0
    with pytest.raises(FumehoodError, match="memroy"):
        parse(bad)
    assert is_self_contained("import io\nprint(io, fumehood)")
    assert not is_self_contained("print(model)") and not is_self_contained("import ray")
