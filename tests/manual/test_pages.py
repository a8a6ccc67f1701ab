"""What holds for every page of the manual. Each page's examples run in the test file of its name."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest

from examples import FENCE, PAGES, ROOT, Reader, blocks
from fumehood import FumehoodError

pytestmark = pytest.mark.once
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


@each_page
def test_each_page_with_examples_has_a_test_that_runs_them(page):
    test = Path(__file__).with_name(f"test_{page.stem.lower()}.py")
    assert not blocks(page) or f'.follow("{page.relative_to(ROOT)}")' in test.read_text()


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


def test_each_page_that_the_code_names_exists():
    folders = ("src", "tests", "bench", "examples", "scripts", "soak", "fuzz", "parity")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {
        name.decode()
        for path in (*files, ROOT / "Makefile")
        if path.suffix != ".pyc" and "tests/compatibility/samples" not in str(path)
        for name in re.findall(rb"(?<![\w/])docs/[a-z-]+\.md", path.read_bytes())
        if not path.name.startswith("test_")  # tests make projects with such files
    }
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_checks_notice_a_broken_link_and_a_missing_test(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `title`\n[a](#a-title) [b](#other) [c](gone.md) `tests/conftest.py` `tests/gone.py` `test_gone`"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    assert list(missing_tests(page)) == ["tests/gone.py", "test_gone"]


@pytest.mark.parametrize(
    ("language", "right", "wrong"),
    [
        ("sh", "true\ntrue", "false\ntrue"),
        ("console", "$ echo one two\none ...", "$ echo one two\ntwo ..."),
        ("console", "$ true", "$ false"),
        ("python", "import fumehood", "import fumehod"),
        ("toml", "[limits]\nmemory = '1GiB'", "[limits]\nmemroy = '1GiB'"),
    ],
)
def test_a_wrong_example_fails(language, right, wrong, workspace, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{right}\n```\n")
    Reader(workspace).follow(page)
    page.write_text(f"```{language}\n{wrong}\n```\n")
    with pytest.raises((AssertionError, FumehoodError)):
        Reader(workspace).follow(page)
