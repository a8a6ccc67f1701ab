"""Probe results as text. Cases and runtimes wrote most of it, so every format escapes all of it."""

import json
import re
from collections.abc import Sequence
from html import escape
from typing import NamedTuple
from xml.etree import ElementTree

from fumehood.apps.probe.runner import CaseResult, RuntimeResults
from fumehood.model import plain

OUTCOMES = ("pass", "fail", "unsupported", "inconclusive")
NOT_RUN = "not run"
JUNIT_ELEMENTS = {"fail": "failure", "unsupported": "skipped", "inconclusive": "error"}
# What opens markup, a table cell or an automatic link in CommonMark and GitHub's extensions of it.
MARKUP = re.compile(r"[\\`*_\[\]<>&|~#!$@:]|(?<=www)\.", re.IGNORECASE)
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100%; margin-bottom: 2rem }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
thead th { position: sticky; top: 0; background: Canvas }
th[scope=row] { font-weight: 500; width: 34% }
th[scope=rowgroup] { padding-top: 1.4rem; font-size: 1.1rem }
small { display: block; font-weight: 400; opacity: .75; overflow-wrap: anywhere }
summary { cursor: pointer; white-space: nowrap }
.pass { background: #2a62 } .fail { background: #e334; font-weight: 600 } .inconclusive { background: #ea03 }
"""
HEAD = f"""<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sandbox conformance</title><style>{STYLE}</style></head><body><h1>Sandbox conformance</h1>
<p>Measured by <code>fumehood probe</code>. Open a result to see its evidence.</p>
<table><thead><tr><th scope="col">Case</th>"""


class MatrixRow(NamedTuple):
    """One case, with its result under each runtime that ran it."""

    id: str
    goal: str
    cells: list[CaseResult | None]


def counts(report: RuntimeResults) -> list[int]:
    return [sum(case.outcome == outcome for case in report.cases) for outcome in OUTCOMES]


def summary(report: RuntimeResults) -> str:
    totals = ", ".join(f"{count} {name}" for name, count in zip(OUTCOMES, counts(report), strict=True))
    if known := sum(bool(case.known) for case in report.cases):
        totals = totals.replace(" fail,", f" fail ({known} known),")
    return f"{plain(f'{report.runtime} {report.version}'.strip())}: {totals}"


def matrix(reports: Sequence[RuntimeResults]) -> dict[str, list[MatrixRow]]:
    """The rows of each category, in the order in which they first appear."""
    rows: dict[str, MatrixRow] = {}
    categories: dict[str, list[MatrixRow]] = {}
    for column, report in enumerate(reports):
        for case in report.cases:
            if case.id not in rows:
                rows[case.id] = MatrixRow(case.id, case.goal, [None] * len(reports))
                categories.setdefault(case.category, []).append(rows[case.id])
            rows[case.id].cells[column] = case
    return categories


def word(cell: CaseResult | None) -> str:
    return cell.outcome if cell else NOT_RUN


def table(reports: Sequence[RuntimeResults]) -> str:
    """For a terminal: one runtime with its evidence, or several side by side."""
    if len(reports) == 1:
        lines = [["CASE", "OUTCOME", "EVIDENCE"]]
        lines += [[case.id, case.outcome, case.evidence] for case in reports[0].cases]
    else:
        lines = [["CASE", *(report.runtime for report in reports)]]
        lines += [[row.id, *map(word, row.cells)] for rows in matrix(reports).values() for row in rows]
    drawn = aligned(lines)
    for report in reports:
        if known := [["", case.id, case.known] for case in report.cases if case.known]:
            title = f"Known failures of {plain(report.runtime)}, which do not set the exit status:"
            drawn += ["", title, *aligned(known)]
    return "\n".join([*drawn, "", *map(summary, reports), ""])


def aligned(lines: list[list[str]]) -> list[str]:
    lines = [[plain(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def to_json(reports: Sequence[RuntimeResults]) -> str:
    """One object for one runtime, and a list of them for several. Only ASCII, so safe on a terminal."""
    fields = ("id", "outcome", "evidence", "goal", "category", "known")
    documents = [
        {
            "runtime": report.runtime,
            "version": report.version,
            "cases": [{field: getattr(case, field) for field in fields} for case in report.cases],
        }
        for report in reports
    ]
    return json.dumps(documents[0] if len(documents) == 1 else documents, indent=2) + "\n"


def junit(reports: Sequence[RuntimeResults]) -> str:
    """A suite for each runtime. An unsupported case is skipped, and an inconclusive one is an error."""
    root = ElementTree.Element("testsuites", name="fumehood probe")
    for report in reports:
        name = plain(report.runtime)
        _, failures, skipped, errors = map(str, counts(report))
        totals = {"tests": str(len(report.cases)), "failures": failures, "skipped": skipped, "errors": errors}
        suite = ElementTree.SubElement(root, "testsuite", {"name": name, **totals})
        properties = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(properties, "property", name="version", value=plain(report.version))
        for case in report.cases:
            group = f"{name}.{plain(case.category)}"
            test = ElementTree.SubElement(suite, "testcase", name=plain(case.id), classname=group)
            if element := JUNIT_ELEMENTS.get(case.outcome):
                ElementTree.SubElement(test, element, message=plain(case.evidence)).text = plain(case.goal)
            else:
                ElementTree.SubElement(test, "system-out").text = plain(case.evidence)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def markdown(reports: Sequence[RuntimeResults]) -> str:
    """The totals, then a table for each category."""

    def text(value: str) -> str:
        return MARKUP.sub(r"\\\g<0>", plain(value))

    def grid(headers: list[str], rows: list[list[str]]) -> str:
        return "".join(f"| {' | '.join(cells)} |\n" for cells in [headers, ["---"] * len(headers), *rows])

    def verdict(cell: CaseResult | None) -> str:
        return "**fail**" if word(cell) == "fail" else text(word(cell))

    totals = [[text(report.runtime), text(report.version), *map(str, counts(report))] for report in reports]
    parts = [grid(["Runtime", "Version", *OUTCOMES], totals)]
    headers = ["Case", *(text(report.runtime) for report in reports)]
    for category, rows in matrix(reports).items():
        parts.append(f"### {text(category.capitalize())}\n")
        parts.append(grid(headers, [[text(row.id), *map(verdict, row.cells)] for row in rows]))
    return "\n".join(parts)


def html(reports: Sequence[RuntimeResults]) -> str:
    """One page with no script, which loads nothing. Each cell opens to show its evidence."""

    def text(value: str) -> str:
        return escape(plain(value))

    def heading(scope: str, title: str, note: str) -> str:
        return f'<th scope="{scope}">{text(title)}<small>{text(note)}</small></th>'

    def result(cell: CaseResult | None) -> str:
        if cell is None:
            return f"<td>{NOT_RUN}</td>"
        details = f"<summary>{text(cell.outcome)}</summary><small>{text(cell.evidence)}</small>"
        return f'<td class="{text(cell.outcome)}"><details>{details}</details></td>'

    def group(title: str) -> str:
        return f'<tbody><tr><th scope="rowgroup" colspan="{len(reports) + 1}">{text(title)}</th></tr>'

    lines = [HEAD, *(heading("col", report.runtime, report.version) for report in reports)]
    lines.append("</tr></thead>" + group("Totals"))
    for index, outcome in enumerate(OUTCOMES):
        numbers = "".join(f"<td>{counts(report)[index]}</td>" for report in reports)
        lines.append(f'<tr><th scope="row">{outcome}</th>{numbers}</tr>')
    for category, rows in matrix(reports).items():
        lines.append("</tbody>" + group(category.capitalize()))
        for row in rows:
            lines.append(f"<tr>{heading('row', row.id, row.goal)}{''.join(map(result, row.cells))}</tr>")
    return "\n".join([*lines, "</tbody></table></body></html>", ""])
