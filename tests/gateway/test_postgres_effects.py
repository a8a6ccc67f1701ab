"""Rules and budgets hold for what a statement really reads and changes, on a real server."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from postgres_sessions import FIVE, READ, SYNC, WORK, Denied, bind, changed, rule, run
from psycopg import errors
from psycopg.pq import TransactionStatus

from fumehood import PolicyError, Store
from fumehood.protocols.postgres import wire

CHANGES = ["postgres:insert", "postgres:update", "postgres:delete"]
WRITE_FIVE = FIVE | {"action": CHANGES}
ALL = [rule("allow", "*", resource="db/**")]
NO_SECRETS = [*ALL, rule("deny", "*", resource="db/public.secrets")]
SHOP = """
CREATE TABLE child (parent int REFERENCES t ON DELETE CASCADE);
INSERT INTO child SELECT 1 FROM generate_series(1, 20); INSERT INTO child VALUES (2);
CREATE TABLE secrets (id int, value text); INSERT INTO secrets VALUES (1, 'canary');
CREATE FUNCTION run(text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; RETURN 1; END';
CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN EXECUTE NEW.sql; RETURN NULL; END';
CREATE TABLE now (sql text); CREATE TRIGGER a AFTER INSERT ON now FOR EACH ROW EXECUTE FUNCTION fire();
CREATE TABLE deferred (sql text);
CREATE CONSTRAINT TRIGGER a AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
CREATE FUNCTION by_row(now) RETURNS int LANGUAGE sql AS 'SELECT run($1.sql)';
CREATE DOMAIN checked AS text CHECK (run(VALUE) = 1);
CREATE PROCEDURE commits(text) LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; COMMIT; END';
"""
WAYS = [
    "SELECT run('{}')",
    "INSERT INTO now VALUES ('{}')",
    "INSERT INTO deferred VALUES ('{}')",
    "BEGIN; INSERT INTO deferred VALUES ('{}'); SAVEPOINT a; ROLLBACK TO a; COMMIT",
    "BEGIN; COMMIT /* AND CHAIN */; INSERT INTO deferred VALUES ('{}')",
    "WITH w AS (INSERT INTO now VALUES ('{}')) SELECT 1",
    "EXPLAIN ANALYZE SELECT run('{}')",
    "SELECT x.by_row FROM (SELECT '{}'::text) x",
    "DO $$ BEGIN {}; END $$",
    "INSERT INTO deferred VALUES ('SET CONSTRAINTS ALL DEFERRED; INSERT INTO deferred VALUES ($${}$$)')",
    "ALTER TABLE kept ALTER id TYPE int USING length('{}'::checked)",
]
TRUSTED = [
    rule("allow", "call", resource=["db/public.run", "db/public.commits", "db/public.fire"]),
    rule("allow", "admin", resource="db/pg_catalog.do"),
]


@pytest.fixture
def shop(enter, database):
    database.sql(SHOP)
    return enter


def test_a_cascade_counts(shop, database):
    db = shop(ALL, budgets=[WRITE_FIVE]).connect()
    with pytest.raises(Denied, match="budget"):
        db.execute("DELETE FROM t WHERE id = 1")
    assert db.execute("DELETE FROM t WHERE id = %s", [2]).rowcount == 1
    assert database.sql("SELECT parent, count(*) FROM child GROUP BY 1") == [(1, 20)]


def test_rows_count_and_denied_tables_hold_however_they_are_changed(shop, database):
    db = shop(NO_SECRETS + TRUSTED, budgets=[WRITE_FIVE]).connect()
    for done, way in enumerate(WAYS):
        for change in ("UPDATE t SET n = 100", "DELETE FROM secrets", "TRUNCATE child", "DROP TABLE child"):
            for extended in {False, ";" not in way}:
                with pytest.raises(Denied):
                    db.execute(way.format(change), binary=extended)
                assert db.info.transaction_status == TransactionStatus.IDLE, way
        db.execute(way.format("UPDATE t SET n = n + 1 WHERE id = 1"))
        assert database.value("SELECT sum(n) FROM t") == done + 1, way
    with pytest.raises(Denied, match="ends its own transaction"):
        db.execute("CALL commits('DELETE FROM secrets')")
    held = "DECLARE c CURSOR WITH HOLD FOR SELECT "
    for text in (
        held + "run('DELETE FROM secrets')",
        held + "x.by_row FROM (SELECT 'DELETE FROM secrets'::text) x",
        f"SELECT run($${held} run('DELETE FROM secrets')$$)",
    ):
        with pytest.raises(Denied, match="HOLD"):
            db.execute(text)
    with pytest.raises(Denied, match="cannot be counted"):
        db.execute("TRUNCATE child")
    assert database.sql("SELECT (SELECT count(*) FROM secrets), count(*) FROM child") == [(1, 21)]


def test_changes_made_while_a_statement_is_parsed_or_planned_count(shop, database):
    database.sql(
        "CREATE FUNCTION early(text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN run($1); END'"
    )
    raw = shop(ALL, budgets=[WRITE_FIVE]).raw()
    for rows, outcome in ((6, 0), (5, 5)):
        change = b"UPDATE t SET n = 1 WHERE id <= %d" % rows
        parsed = b"SELECT '{%s}'::checked[]" % change
        for messages in (
            [wire.parse(b"", parsed), SYNC],
            [wire.query(b"PREPARE p%d AS %s" % (rows, parsed))],
            [
                *(wire.query(b"BEGIN"), wire.parse(b"", b"SELECT early('%s')" % change), bind(), SYNC),
                *map(wire.query, (b"SAVEPOINT a", b"ROLLBACK TO a", b"COMMIT")),
            ],
        ):
            raw.say(*messages, ready=sum(message[:1] in b"QS" for message in messages))
            assert changed(database) == outcome, messages
            database.sql("UPDATE t SET n = 0")


def test_the_clients_own_code_does_not_mislead_the_gateway(shop, database):
    database.sql("""
        CREATE FUNCTION never(oid, int) RETURNS bool RETURN false; CREATE VIEW v AS TABLE secrets;
        CREATE OPERATOR >= (LEFTARG = oid, RIGHTARG = int, FUNCTION = never);
        CREATE OPERATOR = (LEFTARG = oid, RIGHTARG = int, FUNCTION = never);
        CREATE SCHEMA other; CREATE TABLE other.t AS TABLE secrets""")
    way = shop([*NO_SECRETS, *TRUSTED, rule("deny", "select", resource="db/other.*")], budgets=[WRITE_FIVE])
    db = way.connect()
    for text in ("WITH w AS (UPDATE t SET n = 1) SELECT 1", "TABLE v"):
        with pytest.raises(Denied):
            db.execute(text)
    db.execute("SET search_path = 'public'; TABLE t")
    with pytest.raises(psycopg.Error, match="search_path was changed"):
        db.execute("SELECT run('SET search_path = other'); TABLE t")
    assert not changed(database)


def test_a_rule_on_a_column_holds_for_what_a_function_changes_in_the_same_table(shop, database):
    database.sql("ALTER TABLE t ADD other int")
    db = shop([*ALL, rule("deny", "update", when={"columns": "n"})]).connect()
    with pytest.raises(Denied):
        db.execute("UPDATE t SET other = run('UPDATE t SET n = 1 WHERE id = 2') WHERE id = 1")
    assert db.execute("UPDATE t SET other = run('SELECT 1') WHERE id = 1").rowcount == 1
    assert not changed(database)


def test_a_denied_table_is_not_dropped_along_with_something_else(enter, database):
    database.sql("""
        CREATE TYPE mood AS ENUM ('a'); CREATE TABLE whole (id int, mood mood) PARTITION BY LIST (id);
        CREATE TABLE secrets PARTITION OF whole DEFAULT; CREATE SCHEMA scratch; CREATE TABLE scratch.x ()""")
    db = enter([*ALL, rule("deny", "ddl", resource="db/public.secrets")]).connect()
    for what in ("TABLE whole", "SCHEMA public CASCADE", "TYPE mood CASCADE", "OWNED BY app"):
        with pytest.raises(Denied, match="fumehood"):
            db.execute(f"DROP {what}")
    db.execute("DROP SCHEMA scratch CASCADE; DROP TABLE kept CASCADE")
    assert database.sql("SELECT count(mood), to_regclass('kept') FROM secrets") == [(0, None)]


def test_what_cannot_be_counted_is_refused(shop, database):
    server = database.server
    database.sql(
        f"""CREATE EXTENSION postgres_fdw; CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw
        OPTIONS (host '127.0.0.1', port '{server.port}', dbname '{database.name}');
        CREATE USER MAPPING FOR app SERVER s OPTIONS (user 'app', password '{server.password}');
        CREATE FOREIGN TABLE far (n int) SERVER s OPTIONS (table_name 't'); GRANT ALL ON far TO app""",
        user="admin",
    )
    way = shop(ALL, budgets=[WRITE_FIVE])
    with pytest.raises(Denied, match="foreign table"):
        way.connect().execute("SELECT run('UPDATE far SET n = 1')")
    assert way.connect().execute("SELECT count(*) FROM far").fetchone() == (10,)
    server.sql(f"ALTER DATABASE {database.name} SET track_counts = off")
    with pytest.raises(Denied, match="track_counts"):
        way.connect().execute("UPDATE t SET n = 1 WHERE id = 1")
    assert not changed(database)


def test_ordinary_work_goes_on_under_a_write_budget(shop, database):
    database.sql("CREATE FUNCTION fresh() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'")
    way = shop(NO_SECRETS, budgets=[WRITE_FIVE])
    db, notices = way.connect(), []
    db.add_notice_handler(notices.append)
    for text in (
        "CREATE SEQUENCE s; SELECT nextval('s')",
        "SELECT * FROM t FOR UPDATE",
        "EXPLAIN UPDATE t SET n = 1",
        "WITH w AS (UPDATE t SET n = 1 WHERE id = 1 RETURNING id) TABLE w",
        "LOCK t; SET LOCAL work_mem = 4096; UPDATE t SET n = 1 WHERE id = 2",
        "BEGIN; UPDATE t SET n = 1 WHERE id = 3; ALTER TABLE t ADD m float DEFAULT random(); END",
        "CREATE TABLE wide (id int PRIMARY KEY, body text); CREATE MATERIALIZED VIEW m AS TABLE kept",
        "ALTER TABLE wide ADD u int DEFAULT fresh()",
        "ALTER TABLE wide ALTER id TYPE bigint",
        "/* a comment */ CREATE INDEX CONCURRENTLY i ON wide (body)",
        "DROP INDEX CONCURRENTLY i",
        "REFRESH MATERIALIZED VIEW m",
        "ANALYZE t",
        "CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parts DEFAULT",
        "ALTER TABLE parts ADD u int DEFAULT fresh()",
        "DROP TABLE wide CASCADE",
        "BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE t; COMMIT AND CHAIN; UPDATE t SET n = 1 WHERE id = 9",
        "ROLLBACK",
        "BEGIN; /* first */ LOCK t; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; COMMIT",
        "VACUUM t",
        "CREATE INDEX CONCURRENTLY ON t (n)",
        "DECLARE c CURSOR WITH HOLD FOR TABLE t",
        "DISCARD ALL",
        "",
    ):
        db.execute(text)
    db.execute("VACUUM t", binary=True)
    with db.transaction():
        with pytest.raises(Denied), db.transaction():
            db.execute("UPDATE t SET n = 1")
        db.execute("UPDATE t SET n = 1 WHERE id = 4")
    assert (changed(database), notices) == (4, [])


def test_a_call_is_the_whole_request(enter, database):
    updates = [b"UPDATE t SET n = 1 WHERE id = %d" % id for id in range(1, 7)]
    for budget in (WRITE_FIVE, {"action": "postgres:update", "max": 5, "scope": "call"}):
        raw = enter(WORK, budgets=[budget]).raw()
        assert raw.query(b";".join(updates)).endswith("E42501 ZI")
        assert raw.say(*map(run, updates), SYNC).endswith("E42501 ZI")
        assert not changed(database)
        assert raw.query(b";".join(updates[:5])) == "C C C C C ZI"
        assert "E" not in raw.say(*map(run, updates[1:]), SYNC)
        assert changed(database) == 6
        database.sql("UPDATE t SET n = 0")


def test_a_budget_on_a_view_or_a_partitioned_table_counts_each_row_once(enter, database):
    database.sql("""
        CREATE VIEW v AS TABLE t; CREATE TABLE p (id int) PARTITION BY RANGE (id);
        CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (99); CREATE TABLE p2 PARTITION OF p DEFAULT""")
    budgets = [WRITE_FIVE | {"name": name, "resource": f"db/public.{name}"} for name in ("v", "p", "p*")]
    db = enter(ALL, budgets=[one | {"name": str(at)} for at, one in enumerate(budgets)]).connect()
    for text in (
        "UPDATE v SET n = 1 WHERE id <= {}",
        *(f"INSERT INTO {p} SELECT generate_series(1, {{}})" for p in ("p", "p1")),
    ):
        with pytest.raises(Denied):
            db.execute(text.format(6))
        assert db.execute(text.format(5)).rowcount == 5
    assert (changed(database), database.value("SELECT count(*) FROM p")) == (5, 10)


def test_a_budget_on_select_counts_the_rows_returned(enter, database):
    database.sql("CREATE VIEW v AS TABLE t")
    budget = FIVE | {"action": "postgres:select", "resource": "db/public.t"}
    raw = enter(READ, budgets=[budget]).raw()
    assert raw.query(b"TABLE t LIMIT 5") == "T D D D D D C ZI"
    assert raw.query(b"TABLE t") == raw.query(b"TABLE v") == "T E42501 ZI"
    assert raw.query(b"COPY t TO STDOUT") == "E42501 ZI"
    assert raw.query(b"DECLARE c CURSOR WITH HOLD FOR TABLE v") == "C ZI"
    assert raw.query(b"FETCH 6 FROM c") == "T E42501 ZI"
    writer = enter(ALL, budgets=[budget]).connect()
    writer.execute("CREATE TEMP VIEW mine AS TABLE t")
    for text in (
        "INSERT INTO kept SELECT id FROM t LIMIT {}",
        "WITH w AS (INSERT INTO kept SELECT id FROM t LIMIT {}) SELECT 1",
        "UPDATE kept SET id = t.n FROM t WHERE t.id = kept.id AND t.id < {}",
        "CREATE MATERIALIZED VIEW m AS TABLE t LIMIT {}",
        "TABLE mine LIMIT {}",
    ):
        with pytest.raises(Denied):
            writer.execute(text.format(6))
        writer.execute(text.format(3))
    some = wire.execute(b"", 3)
    assert (
        raw.say(run(b"TABLE t").removesuffix(wire.execute(b"")), some, some, SYNC) == "1 2 D D D s E42501 ZI"
    )


def test_a_deny_rule_follows_the_data(shop, database):
    database.sql("""
        CREATE VIEW v AS TABLE secrets; CREATE VIEW "v.2" AS TABLE v; CREATE MATERIALIZED VIEW m AS TABLE v;
        CREATE TABLE above (id int, value text); ALTER TABLE secrets INHERIT above;
        CREATE TABLE below () INHERITS (secrets); CREATE TABLE beside () INHERITS (above);
        CREATE FUNCTION f() RETURNS text LANGUAGE sql AS 'SELECT value FROM V'; CREATE VIEW vf AS SELECT f();
        CREATE FUNCTION g() RETURNS text RETURN f(); CREATE FUNCTION fine() RETURNS int RETURN (TABLE kept);
        CREATE VIEW ids AS SELECT id FROM secrets; CREATE VIEW outer_ids AS TABLE ids; ANALYZE secrets;
        CREATE VIEW xml AS SELECT query_to_xml('TABLE secrets', true, true, '')::text;
        CREATE FUNCTION h() RETURNS xml RETURN query_to_xml('TABLE secrets', true, true, '');
        CREATE FUNCTION upper(int) RETURNS text RETURN f(); CREATE FUNCTION peek(t) RETURNS text RETURN f();
        CREATE FUNCTION plain(int) RETURNS text RETURN f();
        CREATE OPERATOR ### (RIGHTARG = int, FUNCTION = plain);
        CREATE TYPE box AS (x text);
        CREATE FUNCTION boxed(int) RETURNS public.box RETURN ROW(f())::public.box;
        CREATE CAST (int AS public.box) WITH FUNCTION boxed""")
    db = shop([*NO_SECRETS, rule("allow", "select", resource="db/public.ids")]).connect()
    control = shop(ALL).connect()
    for text in (
        *(f"TABLE {name}" for name in ("v", '"v.2"', "m", "above", "below", "vf", "pg_stats")),
        *("SELECT f()", "SELECT g()", "SELECT run('TABLE secrets')", "CREATE TEMP TABLE x AS TABLE v"),
        "CREATE OR REPLACE FUNCTION mine() RETURNS int RETURN 1",
        "SELECT table_to_xml('secrets', true, true, '')",
        *("TABLE xml", "SELECT h()", "SELECT upper(1)", "SELECT t.peek FROM t", "SELECT ### 1"),
        *("SELECT 1::public.box", "CREATE OPERATOR @@# (RIGHTARG = text, FUNCTION = ts_stat)"),
        "ALTER FUNCTION plain RENAME TO other",
    ):
        for extended in (False, True):
            with pytest.raises(Denied, match="fumehood"):
                db.execute(text, binary=extended)
        control.execute(text)
    for text in ("TABLE ids", "TABLE outer_ids", "SELECT fine()", "SELECT count(*) + 1 FROM beside"):
        assert db.execute(text).fetchall() == [(1,)]
    db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE t")
    database.sql("CREATE VIEW newer AS TABLE secrets")
    with pytest.raises(Denied):
        db.execute("TABLE newer")


def test_a_deny_rule_holds_for_what_a_change_sets_off(shop, database):
    function = "RETURNS trigger LANGUAGE plpgsql AS"
    database.sql(f"""
        CREATE TABLE copies (value text); CREATE FUNCTION f() RETURNS text RETURN (SELECT value FROM secrets);
        CREATE FUNCTION copy() {function}
            'BEGIN INSERT INTO copies SELECT value FROM secrets; RETURN NULL; END';
        CREATE TRIGGER a AFTER DELETE ON child EXECUTE FUNCTION copy(); CREATE VIEW v AS TABLE child;
        CREATE FUNCTION purge() RETURNS void LANGUAGE sql AS 'DELETE FROM child WHERE false';
        CREATE TABLE defaulted (value text DEFAULT f()); CREATE TABLE ruled (id int);
        CREATE RULE r AS ON INSERT TO ruled DO ALSO INSERT INTO copies SELECT value FROM secrets;
        CREATE FUNCTION audit() {function} 'BEGIN INSERT INTO secrets VALUES (OLD.id); RETURN NEW; END';
        CREATE TRIGGER a AFTER UPDATE ON kept FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE RULE r AS ON DELETE TO kept DO ALSO INSERT INTO secrets VALUES (OLD.id)""")
    deny = rule("deny", "select", resource="db/public.secrets")
    way = shop([*ALL, deny])
    db = way.connect()
    for text in ("UPDATE kept SET id = 2", "DELETE FROM kept", "INSERT INTO child VALUES (3)"):
        db.execute(text)  # an audit table need not be readable
    database.sql("DELETE FROM secrets WHERE value IS NULL")
    for text in (
        *("DELETE FROM t WHERE id = 2", "DELETE FROM v WHERE false", "SELECT purge()"),
        *("INSERT INTO defaulted DEFAULT VALUES RETURNING value", "INSERT INTO ruled VALUES (1)"),
    ):
        with pytest.raises(Denied, match="secrets"):
            db.execute(text)
    assert not database.sql("TABLE copies")
    remedy = next(event["remedy"] for event in way.box.events() if event.get("effect") == "deny")
    (window,) = tomllib.loads(remedy.partition("\n")[2])["rules"]
    assert window == {"effect": "allow", "action": "postgres:call", "resource": ["db/public.copy"]}
    way.box.update_rules(database.policy([*ALL, deny, window]))
    db.execute("DELETE FROM t WHERE id = 2")
    assert database.sql("TABLE copies") == [("canary",)]


def test_an_error_quotes_a_row_only_to_who_may_read_all_of_it(shop, database):
    database.sql("ALTER TABLE secrets ALTER id SET NOT NULL; CREATE VIEW ids AS SELECT id FROM secrets")
    deny = rule("deny", "select", resource="db/public.secrets", when={"columns": "value"})
    blind = [rule("allow", "update", resource="db/**"), rule("allow", "select", resource="db/public.ids")]
    for rules, quoted in ((ALL, True), ([*ALL, deny], False), (blind, False)):
        db = shop(rules).connect()
        for table in ("secrets", "ids"):
            with pytest.raises(errors.NotNullViolation) as caught:
                db.execute(f"UPDATE {table} SET id = NULL")
            assert ("canary" in str(caught.value), caught.value.diag.column_name) == (quoted, "id")


def test_a_rule_on_a_column_follows_it_through_views_and_renames(shop, database):
    database.sql("""
        CREATE VIEW ids AS SELECT id FROM secrets; CREATE VIEW renamed AS SELECT value AS x FROM secrets;
        CREATE VIEW whole AS SELECT id, to_json(s) FROM secrets s;
        ALTER TABLE secrets ADD loud text GENERATED ALWAYS AS (upper(value)) STORED;
        CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN RAISE NOTICE ''%'', OLD; RETURN OLD; END';
        CREATE TRIGGER a BEFORE DELETE ON secrets FOR EACH ROW EXECUTE FUNCTION tell();
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id = 1; RETURN NEW; END';
        CREATE TRIGGER b BEFORE UPDATE ON secrets FOR EACH ROW EXECUTE FUNCTION stamp()""")
    deny = rule("deny", "select", resource="db/public.secrets", when={"columns": "value"})
    db = shop([*ALL, deny]).connect()
    for text in (
        "SELECT x FROM renamed",
        "TABLE whole",
        "ALTER TABLE secrets RENAME value TO x",
        "SELECT loud FROM secrets",
        "DELETE FROM secrets WHERE id = 1",
    ):
        with pytest.raises(Denied):
            db.execute(text)
    db.execute("UPDATE secrets SET id = 2")
    assert db.execute("TABLE ids").fetchall() == [(1,)]


def test_a_rule_against_changes_with_no_condition_holds_through_a_view(enter, database):
    database.sql("CREATE VIEW v AS TABLE t")
    db = enter([*ALL, rule("deny", "update", when={"has_where": False})]).connect()
    with pytest.raises(Denied):
        db.execute("UPDATE v SET n = 1")
    db.execute("UPDATE v SET n = 1 WHERE id = 1")
    assert changed(database) == 1


def test_a_condition_that_its_actions_never_have_is_refused(database):
    with pytest.raises(PolicyError, match="no `columns`"):
        database.policy([rule("deny", "ddl", when={"columns": "n"})])


@pytest.mark.parametrize("text", ["TABLE v", "DELETE FROM t WHERE id = 2"])
def test_an_ask_rule_follows_the_data(shop, database, later, eventually, text):
    database.sql("CREATE VIEW v AS TABLE child")
    db = shop([*ALL, rule("ask", "*", resource="db/public.child")]).connect()
    for answer in (Store().deny, Store().approve):
        call = later(db.execute, text, binary=True)
        (question,) = eventually(Store().approvals)
        assert (question.shown["sql"], database.value("SELECT count(*) FROM child")) == (text, 21)
        answer(question.id)
        assert isinstance(call.exception(20), Denied) == (answer.__name__ == "deny")
    assert database.value("SELECT count(*) FROM child") == 21 - text.startswith("DELETE")


def test_errors_in_a_write_are_as_they_are_outside(enter, database):
    database.sql("CREATE TABLE late (id int REFERENCES t INITIALLY DEFERRED)")
    way, text = enter(), "UPDATE t SET n = length('é'); UPDATE t SET missing = 1"
    assert way.raw().query(b"INSERT INTO late VALUES (99)") == "E23503 ZI"
    with pytest.raises(psycopg.errors.UndefinedColumn) as caught:
        way.connect().execute(text)
    assert (int(caught.value.diag.statement_position), changed(database)) == (text.index("missing") + 1, 0)


def test_a_write_does_not_commit_once_fumehood_is_killed(enter, database, workspace, tmp_path, eventually):
    (policy := tmp_path / "policy.json").write_text(json.dumps(database.document()))
    argv = [
        sys.executable,
        "-m",
        "fumehood",
        "run",
        "--policy",
        policy,
        "--",
        "psql",
        "-Xc",
        "UPDATE t SET n = 1",
    ]
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query ^@ 'UPDATE'"
    with ExitStack() as stack, psycopg.connect(database.direct_url) as holder:
        holder.execute("SELECT FROM t FOR UPDATE")
        with subprocess.Popen(argv, cwd=workspace, stdin=subprocess.DEVNULL) as process:
            eventually(lambda: database.value(others + " AND wait_event_type = 'Lock'"), timeout=30)
            # The worst case: the supervisor learns of the kill and of the server's answer at once.
            for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                stack.callback(os.kill, int(child), signal.SIGCONT)
                os.kill(int(child), signal.SIGSTOP)
            process.send_signal(signal.SIGKILL)
        holder.commit()
        eventually(lambda: not database.value(others + " AND wait_event IS DISTINCT FROM 'ClientRead'"))
    eventually(lambda: not database.value(others))
    assert not changed(database)
    subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, check=True)
    assert changed(database) == 10
