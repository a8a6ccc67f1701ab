import contextlib
import random

import pytest

from fumehood.protocols.graphql import BadDocument, summarize

RICH = '''
query Read($a: [[Int!]]! = [[1, -2.5e3]] @x, $b: In = {c: "}", d: $e}) @live { viewer { login } }
mutation Write { safe: drop(note: """ } " \\n """) @skip(if: true) { id } ...A ... on M { b } ... { c } }
fragment A on M { d # } hidden
  ...B }
fragment B on M { e { ...A deep } ...A }
'''


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("{ a, b { c } a }", None, ("query", ["a", "b"], ["c"])),
        ('subscription { on(s: "", t: """""") }', None, ("subscription", ["on"], [])),
        ("query mutation { query }", None, ("query", ["query"], [])),
        (RICH, "Read", ("query", ["viewer"], ["login"])),
        (RICH, "Write", ("mutation", ["drop", "d", "e", "b", "c"], ["id", "d", "e", "deep"])),
    ],
)
def test_fields_are_found_through_aliases_and_fragments(text, name, expected):
    assert summarize(text, name) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "{}", "{ a", "{ a } }", "{ ...Missing }", "type A { b: C }", "{ a(b: 1c) }", '{ a(b: "c) }'),
        *(RICH, "{ a } mutation M { b }", "query A { a } mutation A { b }", "{ é }"),
        "{ ...A } fragment A on Q { a } fragment A on Q { b }",
        *("{ a # \r b\n }", "{ a # \u2028 b\n }", '{ a(b: """ \\""" ) c(d: """) }'),
        pytest.param("{ a " * 65 + "}" * 65, id="deep"),
        pytest.param("{ a(b: " + "[" * 5000, id="deep value"),
        pytest.param("{" + "a " * 100_001 + "}", id="long"),
    ],
)
def test_doubtful_documents_are_refused(text):
    with pytest.raises(BadDocument):
        summarize(text)


def test_a_name_that_picks_no_operation_is_refused():
    with pytest.raises(BadDocument):
        summarize("query A { a }", "B")


def test_fragments_that_multiply_are_read_once():
    fragments = "".join(f"fragment F{n} on Q {{ ...F{n + 1} ...F{n + 1} }}" for n in range(2000))
    assert summarize("{ ...F0 }" + fragments + "fragment F2000 on Q { a }") == ("query", ["a"], [])


def test_cut_or_damaged_documents_give_an_answer_or_doubt():
    chance, answers = random.Random(1), 0
    for at in list(range(len(RICH))) * 4:
        for text in (RICH[:at], RICH[:at] + chance.choice('{}()[]"\\#.:$@ a') + RICH[at + 1 :]):
            with contextlib.suppress(BadDocument):
                kind, fields, _ = summarize(text, "Write")
                assert kind == "mutation" and all(field.isidentifier() for field in fields)
                answers += 1
    assert answers > 100
