"""Each shipped example does what its first line says. Only the services' addresses are changed."""

import os
import time
import tomllib
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from servers import HttpServer

import fumehood
from fumehood.apps.demo.servers import Database, postgres_programs

EXAMPLES = Path(__file__).parents[1] / "examples/policies"


@pytest.fixture
def server(need):
    need("curl")
    with closing(HttpServer()) as started:
        yield started


def aimed_at(server, example):
    data = tomllib.loads((EXAMPLES / example).read_text())
    for service in data["services"].values():
        service["url"] = server.url
    return data | {"network": {"resolve": {server.host: server.address}}}


def test_at_most_100_api_calls_in_a_run(server):
    policy = fumehood.Policy.from_dict(aimed_at(server, "api-budget.toml"))
    with fumehood.Sandbox(policy) as box:
        result = box.run(["curl", "-sS", f"{server.url}/[1-103]"])
    assert len(server.requests) == 100
    assert {denial.rule for denial in result.denials} == {"api-calls"}
    fumehood.run(["curl", "-sS", server.url], policy=policy)
    assert len(server.requests) == 101


@pytest.fixture(scope="module")
def database(need):
    with ExitStack() as stack:
        started = Database(stack, need(postgres_programs(), "PostgreSQL"))
        started.reset()
        yield started


@pytest.mark.once  # initdb needs an account, which the second pass lacks
@pytest.mark.parametrize(("hour", "calls"), [(3, 0), (12, 1)])
def test_no_production_database_between_two_and_six(database, monkeypatch, hour, calls):
    """The clock cannot be set, so the window moves to a zone where it is that hour now."""
    zones = (f"Etc/GMT{offset:+}" for offset in range(-12, 13))
    now = time.time()
    data = tomllib.loads((EXAMPLES / "maintenance-window.toml").read_text())
    during = data["rules"][1]["during"]
    during["zone"] = next(zone for zone in zones if datetime.fromtimestamp(now, ZoneInfo(zone)).hour == hour)
    monkeypatch.setenv("DATABASE_URL", database.url)
    count = '"$PSQL" -Atc "SELECT count(*) FROM customers" "$DATABASE_URL"'
    result = fumehood.run(count, policy=fumehood.Policy.from_dict(data), env=database.settings)
    assert result.stdout == "500\n" * calls, result.stderr
    assert [denial.rule for denial in result.denials] == ["maintenance-window"] * (1 - calls)


@pytest.mark.parametrize(("at", "status"), [("01:59", 0), ("02:00", 1), ("06:00", 0)])
def test_the_window_is_in_berlin(cli, at, status):
    policy = EXAMPLES / "maintenance-window.toml"
    done = cli(
        "check", "--policy", policy, "postgres:select", "prod/public.t", "--at", f"2030-07-01T{at}+02:00"
    )
    assert done.returncode == status


@pytest.mark.parametrize(
    ("folder", "answer", "lands"), [("infra", False, 0), ("infra", True, 1), ("src", False, 1)]
)
def test_a_person_approves_any_change_under_infra(workspace, folder, answer, lands):
    (workspace / folder).mkdir()
    policy = fumehood.Policy.load(EXAMPLES / "infra-approval.toml")
    result = fumehood.run(f"echo new > {folder}/main.tf", policy=policy, workspace=workspace)
    assert (result.exit_code, os.listdir(workspace / folder)) == (0, [])
    asked = []

    def person(request):
        asked.append(request)
        return answer

    if lands:
        fumehood.Store().apply(result.sandbox_id, on_ask=person)
    else:
        with pytest.raises(fumehood.DeniedError):
            fumehood.Store().apply(result.sandbox_id, on_ask=person)
    assert len(os.listdir(workspace / folder)) == lands
    assert len(asked) == (folder == "infra")
