"""File rules over stages with many symlinks: the work is linear, and no name escapes a rule."""

import os
import random
import sys
from functools import partial

import pytest
from stages import rule

from fumehood import DeniedError
from fumehood.api import file_actions, review, staged
from fumehood.api.shares import shares
from fumehood.policy.file_rules import FilePattern
from fumehood.policy.patterns import resource_pattern
from fumehood.workspace.applying.diff import Diff
from fumehood.workspace.staging.stage import Stage


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(os.urandom(4).hex())


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def packages(top, count):
    """As pnpm lays them out."""
    for n in range(count):
        write(top / f"node_modules/.pnpm/p{n}/index.js")
        link(top / f"node_modules/p{n}", top / f"node_modules/.pnpm/p{n}")


def one_popular_package(top, count):
    for n in range(count):
        write(top / f"lib/f{n}.js")
        link(top / f"apps/a{n}/lib", top / "lib")


def packages_that_link_to_each_other(top, count):
    for n in range(count):
        write(top / f"packages/p{n}/index.js")
        for other in range(max(n - 2, 0), n):
            link(top / f"packages/p{n}/node_modules/p{other}", top / f"packages/p{other}")


def edits(top, count):
    for n in range(count):
        write(top / f"packages/p{n}/index.js")


def nothing(top, count):
    pass


def lines_run(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename in (file_actions.__file__, review.__file__) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.once
@pytest.mark.parametrize(
    ("before", "after", "resource"),
    [
        (nothing, packages, "infra/**"),
        (nothing, packages, "*.tf"),
        (nothing, one_popular_package, "*.tf"),
        (packages_that_link_to_each_other, edits, "packages/**/*.tf"),
    ],
)
def test_the_work_grows_no_faster_than_the_stage(before, after, resource, stage, state, tmp_path):
    def work_for(count):
        (top := tmp_path / f"top{count}").mkdir()
        before(top, count)
        id = stage("true", "true", top=top, rules=rule("deny", resource))
        after(stage.files, count)
        with Stage.open(state, id) as opened:
            (share,) = shares(found := Diff(opened, None))
            return lines_run(partial(review.Review(found).actions, share))

    assert work_for(100) < 5.5 * work_for(20)


def test_a_rule_sees_through_each_of_many_links_to_one_folder(stage, state, workspace):
    links = "mkdir a z; for n in a/1 a/2 z/1 z/2; do ln -s ../lib $n; done"
    id = stage("mkdir lib; echo x > lib/main.tf", links, rules=rule("deny", "z/*/*.tf"))
    with pytest.raises(DeniedError, match=r"z/\d/main.tf"):
        staged.apply(state, id)
    assert staged.apply(state, id, paths=[workspace / "a"])["applied"]


@pytest.mark.parametrize(
    "source",
    ["a/**", "*.x", "a/*/b", "**/a/b", "a/**/b.x", "[a]", "**/[a]/b", "a**b", "**.x", "{a,b}/?", "É/b"],
)
def test_folders_in_one_state_have_the_same_matches_beneath_them(source):
    pattern, own, dice = FilePattern(source), resource_pattern(source, wide=True), random.Random(source)

    def paths(count):
        names = ["a", "b", "A", "[a]", "b.x", "ab", "é"]
        return ["/".join(dice.choices(names, k=dice.randint(1, 3))) for _ in range(count)]

    endings, by_state = ["", *(f"/{path}" for path in paths(40))], {(): [False] * 41}
    for folder in paths(60):
        matches = [pattern.matches(folder + end) or own.matches((folder + end).casefold()) for end in endings]
        assert by_state.setdefault(pattern.state(folder), matches) == matches, folder
