"""What frameworks, dumps and generated SQL send, through a real sandbox to a real server."""

import subprocess
from contextlib import ExitStack

import pytest

import fumehood
from fumehood.front.postgres import read_sql


def allow(verb, resource):
    return {"effect": "allow", "action": f"postgres:{verb}", "resource": f"db/{resource}"}


READ = allow("select", "public.*")


@pytest.fixture
def enter(database, workspace):
    database.sql("CREATE TABLE t (n int, name text)")
    with ExitStack() as stack:
        yield lambda *rules: stack.enter_context(
            fumehood.Sandbox(database.policy(list(rules)), workspace=workspace)
        )


def psql(box, *commands):
    return box.run(["psql", "-XAt", *(f"-c{text}" for text in commands)], timeout=60)


def test_a_rule_for_a_setting_or_a_lock_grants_that_and_leaves_the_reader_read_only(enter):
    tenant = "SELECT set_config('app.tenant', 'a', false)"
    refused = psql(enter(READ), "SELECT set_config('TimeZone', 'UTC', false)", tenant)
    assert refused.stdout == "UTC\n"
    assert "no rule allows postgres:admin db/pg_catalog.set_app%2Etenant" in refused.stderr
    lock = allow("call", "pg_catalog.pg_try_advisory_lock")
    for resource, other in (("pg_catalog.set_app%2Etenant", ""), ("pg_catalog.set_config", "b\n")):
        result = psql(
            enter(READ, allow("admin", resource), lock),
            tenant,
            "SELECT pg_try_advisory_lock(pg_backend_pid())",
            "SELECT set_config('app.other', 'b', false)",
            "SET default_transaction_read_only = off",
            "SHOW transaction_read_only",
        )
        assert result.stdout == f"a\nt\n{other}on\n"


def test_a_rule_for_dropping_columns_lets_no_other_statement_cascade(enter, database):
    database.sql("CREATE TABLE u (a int, b int)")
    for column, resource, left in (("a", "cascade_alter_table", "u"), ("b", "cascade", None)):
        box = enter(allow("ddl", "public.*"), allow("admin", f"pg_catalog.{resource}"))
        result = psql(box, f"ALTER TABLE u DROP {column} CASCADE", "DROP TABLE u CASCADE")
        assert result.stdout.startswith("ALTER TABLE")
        assert database.value("SELECT to_regclass('u')::text") == left


def test_an_archive_has_the_settings_of_its_database_and_no_others(enter, database, workspace):
    database.sql(f"INSERT INTO t VALUES (1, 'ada'); ALTER DATABASE {database.name} SET work_mem = '7MB'")
    database.sql(f"ALTER ROLE app IN DATABASE {database.name} SET work_mem = '8MB'")
    box = enter(READ)
    result = box.run(["pg_dump", "-Fc", "-fdump"])
    assert result.exit_code == 0, result.stderr
    script = subprocess.check_output(["pg_restore", "-C", "-f-", workspace / "dump"], text=True)
    assert all(part in script for part in ("1\tada", "'7MB'", "'8MB'"))
    other = database.value("SELECT oid FROM pg_database WHERE datname = 'template1'")
    ask = (
        f"SELECT unnest(setconfig) FROM pg_db_role_setting WHERE setrole = 0 AND setdatabase = '{other}'::oid"
    )
    database.sql("ALTER DATABASE template1 SET work_mem = '9MB'", user="admin")
    try:
        assert database.value(ask) == "work_mem=9MB"
        assert psql(box, ask, "SELECT 1").stdout == "1\n"
    finally:
        database.sql("ALTER DATABASE template1 RESET work_mem", user="admin")


def test_large_statements_run_and_an_endless_chain_harms_no_connection(enter, database, workspace):
    rows = ", ".join(f"({number}, 'name {number}')" for number in range(100_000))
    (workspace / "endless.sql").write_text("SELECT 1" + "+1" * 100_000 + ";\nSELECT 'same';")
    (workspace / "all.sql").write_text(
        f"BEGIN; INSERT INTO t VALUES {rows};\n\\! psql -XAt -f endless.sql\nSELECT 0{'+1' * 300}; COMMIT;"
    )
    result = enter(allow("insert", "public.t")).run(["psql", "-XAtq", "-fall.sql"], timeout=60)
    assert sorted(result.stdout.split()) == ["300", "same"]
    assert "chains more than 5000 operators" in result.stderr
    assert database.value("SELECT count(DISTINCT name) FROM t") == 100_000


def test_syntax_that_may_be_newer_than_the_parser_says_so():
    text = b"UPDATE t SET n = 1 RETURNING WITH (OLD AS o) o.n"
    assert "cannot check newer syntax" in read_sql(("public",), text, "18.1 (Debian)").error[1]
    assert read_sql(("public",), text, "15.4").error[1] == 'syntax error at or near "WITH"'
