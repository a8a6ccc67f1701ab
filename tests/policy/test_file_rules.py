"""Deny and ask rules reach among files as far as .gitignore would, and allow rules no further than before."""

import os
import random
import subprocess

import pytest
from stages import rule

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.file_rules import FilePattern, Glob, check_file_pattern
from fumehood.policy.matching import Rulebook

TERRAFORM = "infra/prod/main.tf"


def covers(effect, resource, path=TERRAFORM):
    book = Rulebook(Policy.from_dict({"rules": rule(effect, resource)}).rules)
    return book.decide(Action("file:write", path)).code != "no_rule"


@pytest.mark.parametrize("effect", ["deny", "ask"])
@pytest.mark.parametrize(
    "resource",
    [
        *("*.tf", "infra/*", "infra", "prod", "main.t?", "[l-n]ain.tf", "*/prod", "*.TF", "infra**.tf"),
        *("infra/", "prod/", "./infra", "./infra/prod/", "infra//prod", "infra\\prod", "*.tf ", "."),
        *("a,*.tf", "a, infra", "a|infra", "*.{tfvars,tf}", "{a,infra/{b,prod}}/*.tf"),
    ],
)
def test_a_pattern_or_a_near_miss_reaches_the_file(effect, resource):
    assert covers(effect, resource)
    assert resource == "." or not covers(effect, resource, "src/app/main.py")


@pytest.mark.parametrize(
    "resource", ["./prod", "prod/*", "./*.tf", "infr", "infra/*.tf", "main", "[!m]ain.tf"]
)
def test_a_pattern_reaches_no_further_than_in_gitignore(resource):
    assert not covers("deny", resource)


@pytest.mark.parametrize("name", ["app/[id].tsx", "a,b", "{a,b}", "what?", "a\\b", "a%20b", "[", "x "])
def test_a_name_still_matches_itself(name):
    assert covers("deny", name, name)


@pytest.mark.parametrize("resource", ["*.tf", "infra/*", "infra", "infra/prod/main.t?", "a,infra/**"])
def test_an_allow_rule_is_not_widened(resource):
    assert not covers("allow", resource)
    assert covers("allow", "infra/**")


@pytest.mark.parametrize(
    ("resource", "remedy"),
    [
        ("/infra", r"\./infra"),
        ("a,/infra", r"\./infra"),
        ("~/infra", "workspace"),
        ("../infra", "workspace"),
        ("", "workspace"),
        ("!keep.tf", "no exceptions"),
        ("v{1..3}", "range"),
        ("{a,b}" * 20, "list"),
    ],
)
def test_what_cannot_be_read_as_meant_is_refused(resource, remedy):
    with pytest.raises(PolicyError, match=remedy):
        covers("deny", resource)


def test_all_that_git_ignores_is_matched(repo):
    dice = random.Random(11)
    pieces = [*"aab//**?B", "**", "[ab]", "[!a]", "[b-a]", "[[:upper:]]", "[]a]", "\\a", "é", "[a-]"]
    names = ["a", "b", "ab", "ba", "B", "é", "]", "-"]
    paths = sorted({"/".join(dice.choices(names, k=dice.randint(1, 4))) for _ in range(200)})
    matched = 0
    for _ in range(250):
        line = "".join(dice.choices(pieces, k=dice.randint(1, 5)))
        (repo / ".gitignore").write_text(line)
        command = ["git", "check-ignore", "--no-index", "-z", "--stdin"]
        done = subprocess.run(command, cwd=repo, input="\0".join(paths).encode(), capture_output=True)
        ignored = set(os.fsdecode(done.stdout).split("\0")) - {""}
        matched += len(ignored)
        pattern = FilePattern(line)
        assert [path for path in ignored if not pattern.matches(path)] == [], line
        if line.isascii() and not any(odd in line for odd in ("**", "//", "?", "!")) and line[-1] != "/":
            assert set(filter(Glob(line).matches, paths)) == ignored, line
    assert matched > 1000


def test_any_text_is_a_pattern_or_is_refused():
    dice = random.Random(12)
    for _ in range(3000):
        source = "".join(dice.choices("ab/*?[]!^-\\{},|:. \n", k=dice.randint(0, 12)))
        try:
            check_file_pattern(source)
        except PolicyError as error:
            assert error.remedy
        else:
            pattern = FilePattern(source)
            assert pattern.may_hold("a/b") or not pattern.matches("a/b")


def test_many_stars_do_not_backtrack():
    assert not FilePattern("*a" * 200 + "b").matches("/".join(["a" * 255] * 15))
    assert not FilePattern("**/a/" * 100 + "b").matches("a/" * 200 + "c")
