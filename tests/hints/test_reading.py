"""The readers of a failed command's arguments and output, on what programs print and on anything at all."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood.api.hints import clues
from fumehood.api.hints.arguments import MAX_WORDS, arguments_of
from fumehood.api.hints.excerpt import MAX_END, Excerpt

PIECES = st.sampled_from(
    [
        *b"/ ' \" : \\ \n \r \0 \xff > << ; ( ~/ x \x1b[ \x1b]".split(b" "),
        b" ",
        b": ",
        b"No such file",
        b"EROFS",
    ]
)
TEXT = st.lists(PIECES, max_size=60).map(b"".join)


@pytest.mark.parametrize(
    ("line", "error", "name"),
    [
        ("python3: can't open file '/a/b.py': [Errno 2] No such file or directory", "missing", "/a/b.py"),
        ("Error: ENOENT: no such file or directory, open '/a/b'", "missing", "/a/b"),
        ("open /a/b: no such file or directory", "missing", "/a/b"),
        ("x.c:1:10: fatal error: /a/b.h: No such file or directory", "missing", "/a/b.h"),
        ("java.io.FileNotFoundException: /a/b (No such file or directory)", "missing", "/a/b"),
        ("ERROR: file or directory not found: ../b", "missing", "../b"),
        ("/bin/sh: 1: cd: can't cd to /a", "missing", "/a"),
        ("\x1b[1;31merror\x1b[0m: could not read `/a/b`", "missing", "/a/b"),
        ("mkdir: cannot create directory \u2018/a b\u2019: Read-only file system", "read_only", "/a b"),
        ("/usr/bin/tee: out: Read-only file system", "read_only", "out"),
        ("/a/b: Permission denied", "denied", "/a/b"),
    ],
)
def test_the_path_is_found_in_each_programs_words(line, error, name):
    (clue,) = clues.clues_in(clues.lines_of(line.encode()), [])
    assert clue.error == error and name in clue.names
    assert not {"/bin/sh", "/usr/bin/tee"} & set(clue.names)


@settings(max_examples=100)
@given(TEXT)
def test_any_output_and_any_script_give_bounded_answers(text):
    lines = clues.lines_of(text)
    found = clues.clues_in(lines, lines)
    assert len(found) <= clues.MAX_CLUES
    assert all(len(clue.names) <= clues.MAX_NAMES and all(clue.names) for clue in found)
    assert max(map(len, arguments_of([b"sh", b"-c", text]))) <= MAX_WORDS


@settings(max_examples=40)
@given(st.integers(0, 12_000), st.integers(100, 70_000))
def test_an_excerpt_is_bounded_and_holds_whole_lines_from_both_ends(count, size):
    lines = [b"%d\n" % number for number in range(count)]
    whole, excerpt = b"".join(lines), Excerpt()
    for start in range(0, len(whole), size):
        excerpt.add(2, whole[start : start + size])
    kept = excerpt.of(2).splitlines(keepends=True)
    assert len(excerpt.of(2)) <= 2 * MAX_END and set(kept) <= set(lines)
    assert kept[:9] + kept[-9:] == lines[:9] + lines[-9:]
    assert kept == lines or len(whole) > 2 * MAX_END
