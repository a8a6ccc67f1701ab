"""What each statement needs. An action is written `verb resource`, with public. left off."""

import contextlib
import random
import subprocess
import sys

import pytest

from fumehood.protocols.postgres import parser, pg_dump, sql
from fumehood.protocols.postgres.sql import SqlError, analyse

pytestmark = pytest.mark.once


def one(text, path=("public",)):
    (statement,) = analyse(text.encode(), path)
    return statement


def needs(text, path=("public",)):
    statement = one(text, path)
    assert statement.kind != "forbidden", statement.name
    return {f"{verb} {where.removeprefix('public.')}" for verb, where, _ in statement.actions}


def attribute(text, action, name):
    verb, table = action.split()
    return next(found[name] for *what, found in one(text).actions if what == [verb, f"public.{table}"])


NEEDS = {
    'SELECT * FROM A, s."B", db.s.c': "select a, select s.B, select s.c",
    "SELECT (SELECT 1 FROM a) FROM b ORDER BY (SELECT 1 FROM c) LIMIT (SELECT 1 FROM d)": (
        "select a, select b, select c, select d"
    ),
    "TABLE a UNION TABLE b EXCEPT TABLE c": "select a, select b, select c",
    "INSERT INTO a VALUES (1)": "insert a",
    "INSERT INTO a SELECT x FROM b": "insert a, select b",
    "INSERT INTO a VALUES (1) RETURNING id": "insert a, select a",
    "INSERT INTO a VALUES (1) ON CONFLICT DO NOTHING": "insert a",
    "INSERT INTO a VALUES (1) ON CONFLICT (x) DO UPDATE SET y = excluded.y": "insert a, update a",
    "UPDATE a SET x = 1": "update a",
    "UPDATE a SET x = secret": "update a, select a",
    "DELETE FROM a USING b WHERE a.x = b.x": "delete a, select a, select b",
    "MERGE INTO a USING b ON true WHEN MATCHED AND false THEN DELETE WHEN MATCHED THEN UPDATE SET x = 1 "
    "WHEN NOT MATCHED THEN INSERT VALUES (1)": "delete a, update a, insert a, select b",
    # A CTE is not a table, and a table is not a CTE.
    "WITH c AS (DELETE FROM a) SELECT 1": "delete a",
    "WITH c AS (SELECT 1) SELECT * FROM c, (TABLE c) d": "",
    "WITH c AS (TABLE c) TABLE c": "select c",
    "WITH b AS (TABLE c), c AS (TABLE b) TABLE c": "select c",
    "WITH RECURSIVE b AS (TABLE c), c AS (SELECT 1 UNION TABLE c) TABLE b": "",
    "WITH c AS (SELECT 1) TABLE public.c": "select c",
    "WITH c AS (SELECT 1) DELETE FROM c": "delete c",
    "SELECT 1 FROM (WITH c AS (SELECT 1) TABLE c) d, c": "select c",
    "(WITH c AS (SELECT 1) TABLE c) UNION TABLE c": "select c",
    "WITH c AS (SELECT 1) SELECT 1 INTO c": "ddl c, insert c",
    "EXPLAIN DELETE FROM a": "delete a",
    "EXPLAIN (ANALYZE) CREATE TABLE a AS TABLE b": "ddl a, insert a, select b",
    "SELECT 1 INTO TEMP a": "ddl pg_temp.a, insert pg_temp.a",
    "SELECT 1 FROM (TABLE a) x FOR UPDATE OF x": "select a, update a",
    "DECLARE c CURSOR FOR TABLE a": "select a",
    "PREPARE p AS DELETE FROM a": "delete a",
    "EXECUTE p(f())": "call f",
    "COPY a FROM STDIN": "insert a",
    "COPY a FROM STDIN WHERE f(x)": "insert a, call f",
    "COPY (DELETE FROM a RETURNING *) TO STDOUT": "delete a, select a",
    "COPY a TO 'file'": "select a, admin pg_catalog.copy_file",
    "COPY a FROM PROGRAM 'true'": "insert a, admin pg_catalog.copy_program",
    "TRUNCATE a, b CASCADE": "truncate a, truncate b, admin pg_catalog.cascade",
    "LOCK a IN ACCESS SHARE MODE": "",
    "LOCK a": "ddl a",
    "CALL lower(f())": "call lower, call f",
    "DROP TABLE a, s.b": "ddl a, ddl s.b",
    "DROP SCHEMA s CASCADE": "ddl s.*, admin pg_catalog.cascade",
    "ALTER TABLE a DROP x CASCADE": "ddl a, admin pg_catalog.cascade_alter_table",
    "ALTER TABLE s.a RENAME TO b": "ddl s.a, ddl s.b",
    "ALTER TABLE a RENAME x TO y": "ddl a",
    "ALTER TYPE a SET SCHEMA s": "ddl a, ddl s.a",
    "ALTER TABLE a ATTACH PARTITION b DEFAULT": "ddl a, ddl b",
    "ALTER TABLE a DISABLE ROW LEVEL SECURITY": "ddl a, admin pg_catalog.alter_table",
    "CREATE TABLE a (x int DEFAULT f() REFERENCES b, LIKE c) INHERITS (d)": (
        "ddl a, call f, ddl b, select c, ddl d"
    ),
    "CREATE TEMP VIEW a AS TABLE b": "ddl pg_temp.a, select b, ddl b",
    "CREATE INDEX ON a (f(x))": "ddl a, call f",
    "CREATE SEQUENCE a OWNED BY b.x": "ddl a, ddl b",
    "CREATE TYPE a AS ENUM ('x')": "ddl a",
    "COMMENT ON COLUMN a.x IS ''": "ddl a",
    "VACUUM a": "ddl a",
    "VACUUM": "admin pg_catalog.vacuum",
    "DO ''": "admin pg_catalog.do",
    "CREATE ROLE x": "admin pg_catalog.create_role",
    "GRANT ALL ON a TO x": "admin pg_catalog.grant, ddl a",
    "ALTER SYSTEM SET x = 1": "admin pg_catalog.alter_system",
    "CREATE FUNCTION f() RETURNS int RETURN 1": "admin pg_catalog.create_function",
    "CREATE SCHEMA s CREATE TABLE a ()": "admin pg_catalog.create_schema, ddl a",
    "PREPARE TRANSACTION 'x'": "admin pg_catalog.prepared_transaction",
    "COMMIT PREPARED 'x'": "admin pg_catalog.prepared_transaction",
    # Functions, however they are written.
    "SELECT lower('A'), pg_catalog.now(), count(*), 'a' LIKE 'b' ESCAPE 'c', 1::text": "",
    "SELECT public.lower('A')": "call lower",
    "SELECT * FROM f(), a TABLESAMPLE g(1)": "call f, call g, select a",
    "SELECT 1 OPERATOR(s.+) 1, 1::s.t ORDER BY 1 USING OPERATOR(s.<)": "call s.+, call s.t, call s.<",
    "SELECT (1).f": "call f",
    "SELECT ('x'::text).pg_read_file": "admin pg_catalog.pg_read_file",
    "SELECT x.pg_read_file FROM lower('x') x": "admin pg_catalog.pg_read_file",
    "SELECT (SELECT lower.f) FROM lower('x')": "call f",
    "SELECT text.f FROM CAST('x' AS text)": "call f",
    "SELECT x.a, e.key FROM unnest('{1}'::int[]) x(a), json_each('{}') e": "",
    "SELECT query_to_xml('', true, true, '')": "admin pg_catalog.query_to_xml",
    "SELECT public.dblink_exec(''), lo_unlink(1)": "admin dblink_exec, admin pg_catalog.lo_unlink",
    "SELECT uuidv7(), casefold('A'), array_sort('{1}'), json_agg_strict(1), date_add(now(), '1 day')": "",
    """SELECT nextval('A'), setval('s."B"'::regclass, 1)""": "update a, update s.B",
    """SELECT setval(pg_get_serial_sequence('"a"', 'id'), 1)""": "update a, update a_id_seq",
    "SELECT setval(pg_get_serial_sequence('a', $1), 1)": "admin pg_catalog.setval",
    "SELECT nextval('a' || 'b')": "admin pg_catalog.nextval",
    # Catalogues, and names that only look like them.
    "SELECT * FROM pg_class, pg_catalog.pg_type, information_schema.tables": "",
    "TABLE public.pg_class": "select pg_class",
    "TABLE pg_x": "select pg_x, select pg_catalog.pg_x",
    "TABLE information_schema.user_mapping_options": "select information_schema.user_mapping_options",
    "SELECT count(*) FROM pg_subscription WHERE subdbid = 1": "",
    "SELECT s.to_json FROM pg_subscription s": "select pg_catalog.pg_subscription",
    "DELETE FROM pg_class": "admin pg_catalog.pg_class",
    'TABLE "public.a"."b/*%"': "select public%2Ea.b%2F%2A%25",
}


@pytest.mark.parametrize("text", NEEDS)
def test_a_statement_needs_exactly_these_actions(text):
    expected = set(filter(None, NEEDS[text].split(", ")))
    assert needs(text) == expected
    assert one(text).writes == any(not action.startswith("select") for action in expected)


NO_WRITES = {
    "LISTEN x": "call pg_catalog.listen",
    "NOTIFY x": "call pg_catalog.pg_notify",
    "SELECT pg_advisory_lock(1)": "call pg_catalog.pg_advisory_lock",
    "SET session_replication_role = replica": "admin pg_catalog.set_session_replication_role",
    "SELECT set_config('App.Tenant', $1, true)": "admin pg_catalog.set_app%2Etenant",
}


@pytest.mark.parametrize("text", NO_WRITES)
def test_a_setting_lock_or_notification_needs_its_own_rule_and_is_no_write(text):
    assert needs(text) == {NO_WRITES[text]}
    assert not one(text).writes


def test_catalogues_with_secrets_or_data_need_a_rule():
    for name in ("authid", "shadow", "user_mapping", "stats", "statistic", "stat_activity", "largeobject"):
        assert needs(f"TABLE pg_{name}") == {f"select pg_catalog.pg_{name}"}


def test_an_unqualified_name_needs_every_schema_that_might_hold_it():
    assert needs("SELECT f() FROM t", ("a", "b")) == {"select a.t", "select b.t", "call a.f", "call b.f"}
    assert needs("SELECT now() FROM pg_class", ("a", "pg_catalog")) == {"select a.pg_class", "call a.now"}


FORBIDDEN = [
    "SET search_path = other",
    "SET search_path = public, other",
    "SET SCHEMA 'other'",
    "SET \"Search_Path\" = 'PUBLIC'",
    "SET NAMES 'SJIS'",
    "SET standard_conforming_strings = off",
    "SET LOCAL ROLE x",
    "SET ROLE NONE",
    "SET SESSION AUTHORIZATION x",
    "SELECT set_config('ROLE', 'x', false)",
    "SELECT set_config('search_path', $1, false)",
    "SELECT set_config('ro' || 'le', 'x', false)",
    "SELECT set_config('transaction_read_only', 'off', false) FROM a",
    "SELECT set_config(name, 'view', false) FROM pg_settings WHERE name = 'role'",
    "UPDATE pg_settings SET setting = 'x'",
    "WITH c AS (UPDATE pg_catalog.pg_settings SET setting = 'x') SELECT 1",
    "CREATE TEMP VIEW v AS TABLE pg_settings",
    "EXPLAIN ANALYZE EXECUTE p",
    "CREATE TABLE a AS EXECUTE p",
]


@pytest.mark.parametrize("text", FORBIDDEN)
def test_no_rule_can_allow_a_change_to_what_statements_mean(text):
    assert one(text).kind == "forbidden"
    assert one(text).name


def test_asking_for_read_write_is_a_write_with_no_action():
    for text in (
        "BEGIN READ ONLY, READ WRITE",
        "SET TRANSACTION READ WRITE",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE",
        "SET default_transaction_read_only = 0",
        "RESET transaction_read_only",
    ):
        assert (one(text).writes, one(text).actions) == (True, []), text


FREE = {
    "START TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY, DEFERRABLE": "begin",
    "END": "commit",
    "ABORT": "rollback",
    "SAVEPOINT a": "savepoint a",
    "ROLLBACK TO a": "rollback_to a",
    "RELEASE a": "release a",
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY": "set",
    "SET DateStyle = ISO": "set",
    "SET TIME ZONE INTERVAL '1' HOUR": "set",
    "SET client_encoding = 'UTF8'": "set",
    "SET standard_conforming_strings = on": "set",
    "SET search_path = public": "set",
    "RESET ALL": "set",
    "SHOW search_path": "show search_path",
    "PREPARE p AS SELECT 1": "prepare p",
    "EXECUTE p(1)": "execute p",
    "DEALLOCATE p": "deallocate p",
    "DEALLOCATE ALL": "deallocate",
    "DISCARD ALL": "discard all",
    "FETCH c": "cursor c",
    "UNLISTEN *": "other",
    "COPY (SELECT 1) TO STDOUT": "copy_out",
    "SELECT pg_catalog.set_config('search_path', '', false)": "query",
    "SELECT set_config('TimeZone', 'UTC', false)": "query",  # Django
    # What version 18 of pg_dump and psql ask that earlier ones do not.
    "SELECT last_value, is_called FROM pg_catalog.pg_sequence, pg_get_sequence_data(seqrelid)": "query",
    "SELECT e.extname, ae.default_version FROM pg_catalog.pg_extension e LEFT JOIN pg_available_extensions() "
    "ae(name, default_version, comment) ON ae.name = e.extname": "query",
    "SELECT 1 FROM pg_collation WHERE collencoding = pg_catalog.pg_char_to_encoding('UTF8')": "query",
    "SELECT s.name, p.paracl FROM pg_settings s LEFT JOIN pg_parameter_acl p ON s.name = p.parname": "query",
    "SELECT t.tokid, t.alias, t.description FROM pg_catalog.ts_token_type('1'::pg_catalog.oid) t": "query",
    "SELECT current_setting('jit'), set_config('jit', $1, false)": "query",
    "SELECT set_config(name, 'view, foreign-table', false) FROM pg_settings "
    "WHERE name = 'restrict_nonsystem_relation_kind'": "query",
}


@pytest.mark.parametrize("text", FREE)
def test_what_drivers_send_needs_no_rule(text):
    statement = one(text)
    assert f"{statement.kind} {statement.name}".strip() == FREE[text]
    assert (statement.actions, statement.writes) == ([], False)


@pytest.mark.parametrize(
    ("text", "action", "columns"),
    [
        ("SELECT a.x, b.y FROM a, b WHERE z", "select a", "x z"),
        ("SELECT count(*) FROM a", "select a", ""),
        ("SELECT t.* FROM a t", "select a", "*"),
        ("SELECT to_json(t) FROM a t", "select a", "* t"),
        ("SELECT x FROM a t(x)", "select a", "* x"),
        ("SELECT j.x FROM (a JOIN b ON true) j", "select a", "*"),
        ("SELECT 1 FROM a NATURAL JOIN b", "select a", "*"),
        ("SELECT 1 FROM a JOIN b USING (x)", "select a", "x"),
        ("SELECT (SELECT x FROM b) FROM a", "select a", "x"),
        ("SELECT * FROM (SELECT x FROM a) s", "select a", "x"),
        ("INSERT INTO a (y, x) VALUES (1, 2)", "insert a", "x y"),
        ("INSERT INTO a VALUES (1)", "insert a", "*"),
        ("UPDATE a SET (x, y) = (1, 2) WHERE z", "update a", "x y"),
        ("UPDATE a SET x = 1 RETURNING old.y", "select a", "y"),
        ("COPY a (x) TO STDOUT", "select a", "x"),
    ],
)
def test_columns_cover_all_that_might_be_used(text, action, columns):
    assert attribute(text, action, "columns") == columns.split()


def test_has_where_needs_a_condition_that_names_a_column():
    assert attribute("DELETE FROM a WHERE x = 1", "delete a", "has_where")
    for text in (
        "DELETE FROM a",
        "DELETE FROM a WHERE 1 = 1",
        "WITH c AS (DELETE FROM a) SELECT 1 FROM b WHERE x",
        "MERGE INTO a USING b ON a.x = b.x WHEN NOT MATCHED BY SOURCE THEN DELETE",
    ):
        assert not attribute(text, "delete a", "has_where"), text


def test_only_a_statement_whose_tag_counts_its_changes_is_countable():
    for text in ("DELETE FROM a", "COPY a FROM STDIN", "PREPARE p AS UPDATE a SET x = 1", "EXECUTE p"):
        assert one(text).countable, text
    for text in (
        "WITH c AS (DELETE FROM a) SELECT 1",
        "WITH c AS (DELETE FROM a) DELETE FROM a",
        "EXPLAIN ANALYZE DELETE FROM a",
        "COPY (DELETE FROM a RETURNING 1) TO STDOUT",
        "DELETE FROM a WHERE f()",
        "EXECUTE p(f())",
        "TRUNCATE a",
    ):
        assert not one(text).countable, text


def test_statements_are_split_where_the_server_splits_them():
    text = "SELECT 'é;' /* ; */;; DROP TABLE a;SELECT $x$;$x$, '\\' -- ;".encode()
    parts = [text[each.start : each.end].decode().strip("; ") for each in analyse(text, ["public"])]
    assert parts == ["SELECT 'é;' /* ; */", "DROP TABLE a", "SELECT $x$;$x$, '\\' --"]
    assert analyse(b" ; -- nothing", ["public"]) == []


UNREADABLE = {
    "NUL": (b"SELECT 1\0; DROP TABLE a", "22021"),
    "not UTF-8": (b"SELECT '\xff'", "22021"),
    "syntax": (b"SELECT FROM FROM", "42601"),
    "nested": (b"SELECT " + b"(" * 11_000 + b"1" + b")" * 11_000, "54001"),
    "chains in brackets": (b"SELECT " + b"(" * 9 + b"1" + (b"+1" * 999 + b")") * 9, "54001"),
    "after a string": (b"SELECT E'a'\n'\\'', $a$'$a$ /* /* */ ' */, 1" + b"+1" * 6000 + b" -- '", "54001"),
    "wide": (b"SELECT " + b",".join(b"c%d" % n for n in range(999)) + b" FROM t" + b",t" * 999, "54001"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_text_that_cannot_be_judged_is_refused(case):
    text, sqlstate = UNREADABLE[case]
    with pytest.raises(SqlError) as caught:
        analyse(text, ["public"])
    assert caught.value.sqlstate == sqlstate
    assert caught.value.remedy


LINKS = ["+1", "::int", " IS NULL", " UNION SELECT 1, 2", " OPERATOR(=) 1", " = ANY(a)", ' COLLATE "C"']


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_is_read_and_one_that_could_overflow_the_stack_is_not_parsed(link, monkeypatch):
    assert needs("SELECT (TABLE a)" + link * 600) == {"select a"}
    monkeypatch.setattr(parser, "pgparse", None)
    with pytest.raises(SqlError, match="chains more than"):
        one("SELECT 1" + link * (parser.MAX_CHAIN + 1))


def test_constant_rows_do_not_count_as_tokens_and_hide_nothing(monkeypatch):
    monkeypatch.setattr(parser, "MAX_TOKENS", 100)
    rows = ", (-1.5e3, 'é''); --', E'\\'', NULL, '{}'::int[], $1)" * 200
    text = f"INSERT INTO a VALUES ('é'){rows}, (f()){rows}, ((TABLE b)){rows}; DROP TABLE c".encode()
    insert, drop = analyse(text, ["public"])
    assert {where for _, where, _ in insert.actions} == {"public.a", "public.b", "public.f"}
    assert text[drop.start : drop.end] == b" DROP TABLE c"
    with pytest.raises(SqlError) as caught:
        analyse(text + b" oops", ["public"])
    assert caught.value.position == len(text.decode()) + 2
    with pytest.raises(SqlError, match="more than 100 tokens"):
        one("INSERT INTO a VALUES (1)" + ", (f())" * 1000)


def test_rows_are_left_out_only_where_the_parser_sees_rows(monkeypatch):
    text = b"SELECT 1 /* , ('*/; DROP TABLE a; /*') */"
    assert len(parser.parse(text)) == 2
    monkeypatch.setattr(parser, "MAX_CHAIN", 0)
    monkeypatch.setattr(parser, "_scan", lambda _: [(text.index(b","), text.index(b")") + 1)])
    with pytest.raises(SqlError):
        parser.parse(text)


def test_pg_dump_reads_the_settings_of_its_own_database_only():
    text = b"SELECT unnest(setconfig) FROM pg_db_role_setting WHERE setrole = 0 AND setdatabase = '5'::oid"
    assert needs(pg_dump.confine(text).decode()) == set()
    for other in (text, pg_dump.confine(text + b" OR true"), pg_dump.confine(text) + b" OR true"):
        assert needs(other.decode()) == {"select pg_catalog.pg_db_role_setting"}


def outcome(read, text):
    try:
        return read(text, ("public",))
    except SqlError as error:
        return error.sqlstate


def test_the_cache_never_changes_an_answer_and_stays_bounded():
    chance = random.Random(5)
    shapes = [
        "SELECT x FROM t# WHERE y = #;", 'TABLE "t # "', "TABLE t#", "SELECT #; DELETE FROM t#", "TABLE é#",
        "UPDATE t SET x = x + -# WHERE c# IN (#,#) ; ", "SET transaction_read_only = #", "SELECT # -- #",
        "SET standard_conforming_strings = #", "SELECT nextval('s#')", "SELECT t.c# FROM t LIMIT #",
    ]  # fmt: skip
    for _ in range(3000):
        first, *rest = chance.choice(shapes).split("#")
        text = first + "".join(
            f"{chance.randrange(10 ** chance.randrange(12)) % 10**11}{end}" for end in rest
        )
        text = text.replace("= 0", f"= {chance.randrange(2)}").encode()
        assert outcome(analyse, text) == outcome(sql._parse, text), text
    assert len(sql._cache) <= sql.MAX_CACHED


def test_queries_that_differ_only_in_numbers_are_parsed_once(monkeypatch):
    first = one("SELECT abalance FROM pgbench_accounts WHERE aid = 1;")
    monkeypatch.setattr(parser, "pgparse", None)
    assert one("SELECT abalance FROM pgbench_accounts WHERE aid = 98765;").actions == first.actions


def test_a_table_is_found_under_any_nesting():
    chance = random.Random(5)
    layers = [
        "SELECT ({})", "SELECT 1 FROM ({}) s", "WITH c AS ({}) SELECT 1", "SELECT 1 UNION ({})",
        "SELECT 1 WHERE 1 IN ({})", "VALUES (ARRAY({}))", "SELECT 1 FROM unnest(({})) u",
        "SELECT sum(1) FILTER (WHERE EXISTS ({}))", "SELECT rank() OVER (ORDER BY ({}))",
        "SELECT 1 FROM a JOIN b ON ({})", "SELECT x[({})]", "SELECT xmlelement(name a, ({}))",
        "SELECT JSON_ARRAY(({}))", "SELECT 1 FROM XMLTABLE('a' PASSING ({}) COLUMNS a int)",
        "WITH c AS (INSERT INTO a VALUES (1) ON CONFLICT (x) DO UPDATE SET x = ({})) SELECT 1",
        "WITH c AS (MERGE INTO a USING b ON true WHEN NOT MATCHED THEN INSERT VALUES (({}))) SELECT 1",
    ]  # fmt: skip
    for _ in range(300):
        text = "SELECT f() FROM secret"
        for layer in chance.choices(layers, k=chance.randint(1, 6)):
            text = layer.format(text)
        assert {"select secret", "call f"} <= needs(text), text


def test_mangled_statements_give_statements_or_an_sql_error():
    chance = random.Random(5)
    corpus = [text.split() for text in (*NEEDS, *FORBIDDEN, *FREE)]
    read = 0
    for _ in range(5000):
        head, tail = chance.choices(corpus, k=2)
        text = " ".join(head[: chance.randint(1, len(head))] + tail[chance.randint(0, len(tail)) :]).encode()
        with contextlib.suppress(SqlError):
            read += all(0 <= each.start < each.end <= len(text) for each in analyse(text, ["public"]))
    assert read > 500


def test_parsing_imports_nothing_late():
    program = """
import sys
from fumehood.protocols.postgres.sql import SqlError, analyse
sys.meta_path.clear()
for text in b"SELECT '\\xc3\\xa9', set_config('search_path', 'a', true); DO ''", b"SELEC", b"\\xff":
    try:
        print(len(analyse(text, ["public"])))
    except SqlError as error:
        print(error.sqlstate)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "2",
        "42601",
        "22021",
    ]
