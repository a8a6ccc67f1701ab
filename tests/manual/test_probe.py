import re

import pytest

from examples import ROOT, Reader, blocks
from fumehood.apps.probe.case import load

pytestmark = pytest.mark.once
PAGE = ROOT / "docs/probe.md"


def test_the_inspector_the_probe_and_the_questionnaire_run(workspace):
    (case_file,) = (block.text for block in blocks(PAGE) if block.language == "json")
    (workspace / "mine.json").write_text(case_file)
    # In a sandbox, so that the inspector looks at no socket of this host.
    inside = "fumehood run -- sh -c 'sleep 60 & /usr/bin/python3 look.py $! > seen.txt'"
    run = "fumehood run --read \"$PACKAGE\" -- sh -c 'fumehood inspect $$'"
    replace = {"python3 look.py": inside, "fumehood inspect $$": run}
    Reader(workspace, replace=replace, env={"PACKAGE": str(ROOT / "src")}).follow("docs/probe.md")
    assert "all five sets are empty" in (workspace / "seen.txt").read_text()
    assert "capabilities-basic" in (workspace / "results.html").read_text()
    assert "| 8. Are the host's files safe from its writes? | Yes |" in (workspace / "answers.md").read_text()


def test_each_row_of_the_comparison_covers_every_case():
    rows = re.findall(r"^\| .+ \| (\d+) \| (\d+) \| (\d+) \|$", PAGE.read_text(), re.M)
    assert {sum(map(int, row)) for row in rows} == {len(load())}
