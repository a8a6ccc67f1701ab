"""Every format carries the results, and what a case or a runtime wrote stays text."""

import json
import random
from html.parser import HTMLParser
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from fumehood.apps.probe import output
from fumehood.apps.probe.runner import CaseResult, RuntimeResults

PIECES = [
    "<script>",
    "</td>",
    '"',
    "|",
    "\n",
    "\x1b[2J",
    "\x00",
    "\u202e",
    "\ud800",
    "`",
    "*",
    "_",
    "\\",
    "a",
]
PIECES += ["[a](b)", "![a](b)", "&amp;", "]]>", "<!--", "~~", "#", "é", "<http://a.test>"]


def report(name, **outcomes):
    cases = [
        CaseResult(id=case, outcome=outcome, evidence=f"saw {case}", goal=f"Goal {case}.", category="files")
        for case, outcome in outcomes.items()
    ]
    return RuntimeResults(runtime=name, version="1.0", cases=cases)


FIRST = report("first", a="pass", b="fail", c="unsupported", d="inconclusive")
SECOND = report("second", b="pass", e="fail")


def saying(text):
    case = CaseResult(id=text, outcome="fail", evidence=text, goal=text, category=text)
    return [RuntimeResults(runtime=text, version=text, cases=[case])]


def awkward_texts():
    chance = random.Random(6)
    return ["".join(chance.choices(PIECES, k=6)) for _ in range(100)]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, attrs))

    def handle_data(self, data):
        self.texts.append(data)


def rendered(reports):
    return MarkdownIt().enable(["table", "strikethrough"]).render(output.markdown(reports))


def test_the_table_of_one_runtime_has_evidence_and_totals():
    lines = output.table([FIRST]).splitlines()
    assert lines[2].split() == ["b", "fail", "saw", "b"]
    assert lines[-1] == "first 1.0: 1 pass, 1 fail, 1 unsupported, 1 inconclusive"


def test_a_matrix_lines_results_up_by_case_and_shows_what_was_not_run():
    assert ["b", "fail", "pass"] in [line.split() for line in output.table([FIRST, SECOND]).splitlines()]
    assert "| b | **fail** | pass |\n" in output.markdown([FIRST, SECOND])
    assert "| e | not run | **fail** |\n" in output.markdown([FIRST, SECOND])
    texts = Page(output.html([FIRST, SECOND])).texts
    assert texts[texts.index("e") :][:5] == ["e", "Goal e.", "not run", "fail", "saw e"]


def test_json_is_an_object_for_one_runtime_and_a_list_for_several():
    one = json.loads(output.to_json([FIRST]))
    assert one["runtime"] == "first"
    assert one["cases"][1].items() >= {"id": "b", "outcome": "fail", "evidence": "saw b"}.items()
    assert [each["runtime"] for each in json.loads(output.to_json([FIRST, SECOND]))] == ["first", "second"]


def test_junit_counts_only_a_pass_as_a_success():
    first, second = ElementTree.fromstring(output.junit([FIRST, SECOND]))
    assert [case[0].tag for case in first.iter("testcase")] == ["system-out", "failure", "skipped", "error"]
    assert [second.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["2", "1", "0", "0"]


def test_no_format_carries_control_characters():
    for text in awkward_texts():
        for write in (output.table, output.to_json, output.junit, output.markdown, output.html):
            assert write(saying(text)).replace("\n", "").isprintable()


def test_text_survives_json_and_junit():
    for text in awkward_texts():
        assert json.loads(output.to_json(saying(text)))["cases"][0]["evidence"] == text
        failure = ElementTree.fromstring(output.junit(saying(text))).find(".//failure")
        assert failure.get("message") == output.plain(text)


def test_text_adds_no_markup_to_html_or_markdown():
    for write in (output.html, rendered):
        harmless = Page(write(saying("word")))
        for text in awkward_texts():
            page = Page(write(saying(text)))
            assert page.tags == harmless.tags
            assert page.texts.count(output.plain(text)) >= 3
