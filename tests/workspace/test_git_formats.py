"""The parsers of the index, refs and reflogs, against git and against hostile input."""

import random
import subprocess

import pytest
from stages import sh

from fumehood.workspace.git import gitindex, gitrefs

KINDS = {
    "plain": "",
    "v4": "git update-index --index-version 4",
    "split": "git config splitIndex.maxPercentChange 100; git update-index --split-index",
    "sparse": "git sparse-checkout set --sparse-index d1",
}
FILES = """mkdir d1 d2; for n in $(seq 150); do echo $n >d$((n % 2 + 1))/$n; done
mkdir $(printf 'l%.0s' $(seq 200)); echo >$(echo lll*)/f; git add .; git commit -qm Files"""
MORE = "git rm -q d1/2 d1/100; echo x | tee d1/4 d1/140 new later; git add d1 new; git add -N later"


def read(repo):
    folder = repo / ".git"
    return lambda name: (folder / name).read_bytes() if (folder / name).exists() else None


@pytest.mark.parametrize("kind", KINDS)
def test_git_reads_what_was_parsed_and_written_as_its_own(kind, repo):
    sh("\n".join((FILES, KINDS[kind], MORE)), repo)
    look = "git ls-files --sparse --stage -v --debug | sed 's/flags.*//'; git status -s; git write-tree"
    before, original = sh(look, repo), (repo / ".git/index").read_bytes()
    index = gitindex.read(read(repo), "index", b"")
    (repo / ".git/index").write_bytes(gitindex.render(index))
    assert sh(look, repo) == before
    assert gitindex.differs_only_in_status(index, original) == (kind != "split")


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_index_is_parsed_or_refused(kind, repo):
    sh("\n".join((FILES, KINDS[kind], MORE)), repo)
    dice, whole, refused = random.Random(kind), (repo / ".git/index").read_bytes(), 0
    base = gitindex.parse(whole, "sha1", read(repo))
    for _ in range(300):
        body = bytearray(whole[: dice.choice([-20, -20, dice.randrange(len(whole))])])
        for _ in range(dice.randint(1, 4) * bool(body)):
            body[dice.randrange(len(body))] = dice.choice([0, 255, dice.randrange(256)])
        try:
            index = gitindex.parse(bytes(body) + bytes(20), "sha1", read(repo))
        except ValueError:
            refused += 1
        else:
            if merged := gitindex.merge(base, index, base):
                assert not gitindex.changed(index, gitindex.parse(gitindex.render(merged), "sha1"))
    assert 0 < refused < 300


def test_a_refs_name_is_accepted_only_if_git_accepts_it():
    dice, accepted = random.Random(6), 0
    for _ in range(300):
        name = "refs/" + "".join(dice.choices([*"aaab//.@{ ~\\\x7f", "..", ".lock"], k=dice.randint(1, 5)))
        try:
            ours = bool(gitrefs.changed({}, {name: b"a" * 40}))
        except ValueError:
            ours = False
        assert ours == (subprocess.run(["git", "check-ref-format", name]).returncode == 0), name
        accepted += ours
    assert accepted > 20


def test_a_deleted_tag_takes_its_peeled_line_along():
    packed = b"# pack-refs with: peeled \n1 refs/tags/a\n^2\n3 refs/tags/b\n^4\n"
    assert gitrefs.without(packed, {"refs/tags/a"}) == b"# pack-refs with: peeled \n3 refs/tags/b\n^4\n"


def test_a_merged_reflog_has_what_both_kept_and_what_each_added():
    dice = random.Random(7)
    for _ in range(200):
        base = [b"0 %d old\n" % n for n in range(dice.randint(0, 6))]
        kept = [[line for line in base if dice.random() < 0.7] for _ in range(2)]
        added = [[b"0 %d %s\n" % (n, side) for n in range(dice.randint(0, 2))] for side in (b"run", b"host")]
        run, host = (b"".join(kept[side] + added[side]) for side in range(2))
        wanted = [line for line in kept[1] if line in kept[0]] + added[1] + added[0]
        assert gitrefs.merge_reflog(b"".join(base), run, host)[0] == b"".join(wanted)
