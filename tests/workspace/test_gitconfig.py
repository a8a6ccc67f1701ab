import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.workspace.git import gitconfig, gitkeys
from fumehood.workspace.git.gitconfig import Setting
from fumehood.workspace.sensitive import secret_files

ODD = st.text('[]"\\\n\r #;=ab.\t').map(str.encode) | st.binary()
LINES = ["[a]", '[a "B.c"]', "[b.C] k=1", "k = v", "K", ' j = " x;" # c', "k = a\\", "# c", "", "\tj=2\r\n"]
TEXTS = st.lists(st.sampled_from(LINES), max_size=10).map(lambda lines: "\n".join(["[a]", *lines]).encode())
VALUES = st.lists(st.text('ab "\\#;\n\té', max_size=5), max_size=2)
CHANGES = st.dictionaries(
    st.sampled_from(["a.k", "a.j", "a.B.c.k", "b.c.k", 'new.x"y.k']), VALUES, max_size=3
)


def as_git_reads(text):
    listed = subprocess.check_output(["git", "config", "--file", "-", "--list", "-z"], input=text)
    return [(*os.fsdecode(item).split("\n", 1), "true")[:2] for item in listed.split(b"\0")[:-1]]


def test_the_parser_agrees_with_git():
    text = b'\xef\xbb\xbf[A] k = " x " y ; c\r\n# c\n[b "S\\"]"]\n flag\n v = one\\\ntwo\\t#\n[c.d]\nE=\n'
    assert [setting[:2] for setting in gitconfig.parse(text)] == as_git_reads(text[3:])


@given(ODD)
def test_any_bytes_are_read_and_written_back_the_same(content):
    settings = gitconfig.parse(content)
    assert not gitconfig.differences(settings, gitconfig.parse(gitconfig.render(settings)))


@given(TEXTS, CHANGES)
def test_an_edit_changes_its_keys_and_no_other(text, values):
    edited = gitconfig.edit(
        text, {key: [Setting(key, value) for value in new] for key, new in values.items()}
    )
    expected = [pair for pair in as_git_reads(text) if pair[0] not in values]
    expected += [(key, value) for key, new in values.items() for value in new]
    assert sorted(as_git_reads(edited), key=lambda pair: pair[0]) == sorted(
        expected, key=lambda pair: pair[0]
    )


def test_an_edit_keeps_comments_and_drops_an_empty_section():
    text = b'# mine\n[core]\n\tbare = false ; why\n[branch "a"]\n\tremote = origin\n'
    edited = gitconfig.edit(text, {"branch.a.remote": [], "core.eol": [Setting("core.eol", "lf")]})
    assert edited == b"# mine\n[core]\n\tbare = false ; why\n\teol = lf\n"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p%40ss@host:8443/a@b.git", "https://host:8443/a@b.git"),
        ("https://token@host/a", "https://host/a"),
        ("https://host/a?private_token=x", "https://host/a"),
        ("ssh://git:password@host/a", "ssh://git@host/a"),
        ("git@host:a.git", "git@host:a.git"),
    ],
)
def test_a_url_keeps_all_but_its_credentials(url, shown):
    assert gitkeys.shown([Setting("remote.a.url", url)]) == [Setting("remote.a.url", shown)]


@given(
    st.lists(st.sampled_from(["A=", "B_TOKEN=", "'", '"', "\n", "# ", "export ", "\\", "\r\n"]), max_size=8)
)
def test_a_stand_in_never_has_a_variables_value(pieces):
    text = "".join(pieces) + "fake-secret"
    for name in ("/.env", "/.netrc", "/id_rsa", "/secrets.json"):
        assert "fake-secret" not in secret_files.kind_of(name).stand_in(text, "note")
