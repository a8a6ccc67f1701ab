import json

import fumehood

BUDGET = {"action": "tool:call", "sum": "args.n", "max": 10}
POLICY = {
    "rules": [{"effect": "allow", "action": "tool:call"}],
    "budgets": [{**BUDGET, "name": "daily", "scope": "shared", "window": "24h"}, {**BUDGET, "name": "run"}],
}


def test_budgets_shows_shared_ones_and_those_of_a_running_or_named_sandbox(cli):
    def spent(*args):
        return {row["name"]: row["spent"] for row in json.loads(cli("budgets", "--json", *args).stdout)}

    assert spent() == {}
    with fumehood.Guard(fumehood.Policy.from_dict(POLICY)) as guard:
        for amount in (0.1, 0.2):
            guard.authorize("tool:call", "pay", {"args": {"n": amount}})
        assert spent() == {"daily": 0.3, "run": 0.3}
    assert spent("last") == {"daily": 0.3, "run": 0.3}
    assert [line.split()[:5] for line in cli("budgets").stdout.splitlines()[1:]] == [
        ["daily", "shared", "0.3", "10", "1d"]
    ]


def test_a_damaged_database_is_reported_with_a_remedy(cli, fumehood_home):
    (fumehood_home / "budgets.sqlite").write_text("not a database")
    result = cli("budgets")
    assert result.returncode == 125
    assert "remedy" in result.stderr
    assert "Traceback" not in result.stderr
