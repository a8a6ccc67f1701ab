"""Unmodified clients in a real sandbox, judged by what the real server ends up with."""

import os
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from certificates import CA

import fumehood

SHOP = """
CREATE TABLE customers (id serial PRIMARY KEY, name text NOT NULL UNIQUE, tags text[], notes jsonb);
CREATE TYPE state AS ENUM ('open', 'paid');
CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customers, state state DEFAULT 'open',
                     total numeric CHECK (total > 0));
CREATE INDEX ON orders (customer);
CREATE VIEW names AS SELECT name FROM customers;
COMMENT ON TABLE customers IS 'Who buys';
INSERT INTO customers (name) VALUES ('ada'), ('bo');
INSERT INTO orders (customer, total) VALUES (1, 10);
"""


def allow(*verbs, resource="db/public.*"):
    actions = [f"postgres:{verb}" for verb in verbs]
    return [{"name": "work", "effect": "allow", "action": actions, "resource": resource}]


READ, WRITE = allow("select"), allow("select", "insert", "update")
SLEEP = [{"name": "sleep", "effect": "allow", "action": "postgres:call", "resource": "db/*.pg_sleep"}]
SLEEPING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = %s"


@pytest.fixture
def shop(database, workspace, own_python):
    database.sql(SHOP)
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            fumehood.Sandbox(database.policy(*args, **options), workspace=workspace)
        )


def output(box, *argv):
    result = box.run(list(argv), timeout=90)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def psql(*commands):
    return ["psql", "-XAt", "-vON_ERROR_STOP=1", "-vVERBOSITY=verbose", *(f"-c{text}" for text in commands)]


def python(box, program):
    return output(
        box, "python", "-c", "import os\nurl = os.environ['DATABASE_URL']\n" + textwrap.dedent(program)
    )


def names(database):
    return [name for (name,) in database.sql("SELECT name FROM customers ORDER BY id")]


def test_psql_describes_the_database_with_no_rule(shop):
    box = shop([])
    listed = output(box, *psql(r"\dt", r"\d", r"\l", r"\dn", r"\du", r"\df", r"\di", r"\dv", r"\dT", r"\dp"))
    assert "public|customers|table|app" in listed
    assert "customer|integer" in output(box, *psql(r"\d orders", r"\d+ customers", r"\d+ names", r"\dt+"))
    assert "42501" in box.run(psql("TABLE customers")).stderr


def test_psql_copies_out_but_in_only_where_it_may_insert(shop, database, workspace):
    (workspace / "in.csv").write_text("".join(f"n{number}\n" for number in range(20_000)))
    copy_in, reader = psql(r"\copy customers (name) from in.csv csv"), shop(READ)
    assert "42501" in reader.run(copy_in).stderr
    assert names(database) == ["ada", "bo"]
    assert output(shop(WRITE), *copy_in) == "COPY 20000\n"
    output(reader, *psql(r"\copy customers (name) to out.csv csv"))
    assert (workspace / "out.csv").read_text().split() == names(database)


def test_psql_cannot_drop_a_table_and_its_connection_survives(shop, database):
    result = shop(WRITE).run(["psql", "-XAt", "-cDROP TABLE orders", "-cSELECT count(*) FROM orders"])
    assert (result.stdout, database.value("SELECT count(*) FROM orders")) == ("1\n", 1)
    assert "ERROR" in result.stderr
    output(shop(allow("ddl")), *psql("DROP TABLE orders"))
    assert database.value("SELECT to_regclass('orders')") is None


def test_ctrl_c_in_psql_stops_the_statement_on_the_server(shop, database, workspace, eventually):
    script = "psql -Xc 'SELECT pg_sleep(60)' & until [ -e go ]; do sleep 0.05; done; kill -INT $!; wait $!"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(shop().run, ["sh", "-c", script], timeout=30)
        eventually(lambda: database.value(SLEEPING, [database.name]), timeout=20)
        (workspace / "go").touch()
    assert "canceling statement due to user request" in running.result().stderr
    assert database.value(SLEEPING, [database.name]) == 0


def test_psycopg_works_with_parameters_pipelines_cursors_and_copy(shop, database):
    program = """
        import psycopg
        add = "INSERT INTO customers (name) VALUES (%s)"
        with psycopg.connect(url, prepare_threshold=0) as db:
            db.cursor().executemany(add, [["c"], ["d'; DROP TABLE orders; --"]])
            with db.cursor().copy("COPY customers (name) FROM STDIN") as copy:
                copy.write_row(["é"])
            with db.cursor("named", binary=True) as cursor:
                print(len(cursor.execute("SELECT * FROM customers WHERE id > %s", [1]).fetchmany(3)))
            try:
                with db.transaction(), db.pipeline():
                    db.execute(add, ["undone"])
                    db.execute("DELETE FROM orders WHERE id = %s", [1])
                    db.execute(add, ["skipped"])
            except psycopg.errors.InsufficientPrivilege:
                print("denied")
            db.execute(add, ["last"])
    """
    assert python(shop(WRITE), program) == "3\ndenied\n"
    assert names(database) == ["ada", "bo", "c", "d'; DROP TABLE orders; --", "é", "last"]
    assert database.value("SELECT count(*) FROM orders") == 1


def test_asyncpg_works_with_its_pool_types_cursors_copy_and_timeouts(shop, database, workspace, eventually):
    program = """
        import asyncio, asyncpg
        async def main():
            async with asyncpg.create_pool(url, min_size=1, max_size=2) as pool:
                await pool.executemany("INSERT INTO customers (name, tags) VALUES ($1, $2)", [("c", ["x"])])
                print(await pool.fetchval("SELECT id FROM orders WHERE state = ANY($1::state[])", ["open"]))
                await pool.copy_records_to_table("customers", records=[("d",)], columns=["name"])
                async with pool.acquire() as db, db.transaction():
                    print(*[row[0] async for row in db.cursor("SELECT name FROM customers", prefetch=1)])
                try:
                    await pool.execute("DELETE FROM orders WHERE id = $1", 1)
                except asyncpg.InsufficientPrivilegeError:
                    print("denied")
                slow = asyncio.create_task(pool.fetch("SELECT pg_sleep(600)"))
                while not os.path.exists("go"):  # the server ignores a cancel that comes before the statement
                    await asyncio.sleep(0.02)
                try:
                    await asyncio.wait_for(slow, 0.01)
                except TimeoutError:
                    print(await pool.fetchval("SELECT 'cancelled'"))
        asyncio.run(main())
    """
    with ThreadPoolExecutor() as pool:
        running = pool.submit(python, shop(WRITE + SLEEP), program)
        eventually(lambda: running.done() or database.value(SLEEPING, [database.name]), timeout=60)
        (workspace / "go").touch()
    assert running.result() == "1\nada bo c d\ndenied\ncancelled\n"
    assert database.sql("SELECT tags FROM customers WHERE id > 2 ORDER BY id") == [(["x"],), (None,)]
    assert database.value("SELECT count(*) FROM orders") == 1


@pytest.mark.once
def test_sqlalchemy_reflects_the_schema_and_its_orm_writes(shop, database, monkeypatch):
    monkeypatch.setenv("TEST_DATABASE_URL", database.url.replace("postgresql:", "postgresql+psycopg:"))
    program = """
        import sqlalchemy as sa
        from sqlalchemy.ext.automap import automap_base
        from sqlalchemy.orm import Session
        engine, base = sa.create_engine(url, pool_pre_ping=True), automap_base()
        base.prepare(autoload_with=engine)
        Customer, Order = base.classes.customers, base.classes.orders
        print(Customer.__table__.comment, *Order.__table__.c.state.type.enums, end=' ')
        print(*sa.inspect(engine).get_view_names())
        with Session(engine) as session:
            session.add_all([Order(customers=Customer(name=name), total=5) for name in "cd"])
            session.get(Customer, 2).name = "bob"
            session.commit()
            session.delete(session.get(Order, 1))
            try:
                session.commit()
            except sa.exc.ProgrammingError as error:
                session.rollback()
                print(error.orig.sqlstate, session.query(Order).join(Customer).count())
    """
    assert python(shop(WRITE), program) == "Who buys open paid names\n42501 3\n"
    assert names(database) == ["ada", "bob", "c", "d"]


def test_pg_dump_gives_the_same_dump_as_it_does_outside(shop, database):
    def lines(dump):
        return [line for line in dump.splitlines() if not line.startswith(("\\restrict", "\\unrestrict"))]

    box = shop(READ)
    direct = subprocess.run(
        ["pg_dump", database.direct_url], capture_output=True, text=True, check=True
    ).stdout
    assert "1\tada" in direct
    assert lines(output(box, "pg_dump")) == lines(direct)
    partial = shop(allow("select", resource="db/public.orders*")).run(["pg_dump"])
    assert partial.exit_code != 0
    assert "ada" not in partial.stdout


@pytest.mark.once
def test_pg_dump_gives_the_definition_of_a_denied_table(shop):
    box = shop([*READ, {"effect": "deny", "action": "postgres:*", "resource": "db/public.customers"}])
    for flag in ("-s", "--exclude-table-data=customers"):
        dump = output(box, "pg_dump", flag)
        assert "CREATE TABLE public.customers" in dump and "\tada" not in dump
    whole = box.run(["pg_dump"])
    assert whole.exit_code != 0 and "\tada" not in whole.stdout


@pytest.mark.once
def test_pgbench_runs_in_each_query_mode(shop, database):
    subprocess.run(["pgbench", "-iq", "-Idtgp", database.direct_url], capture_output=True, check=True)
    box = shop(WRITE)
    for done, mode in enumerate(["simple", "extended", "prepared"], 1):
        output(box, "pgbench", "-n", "-c2", "-t20", "-M", mode)
        assert database.value("SELECT count(*) FROM pgbench_history") == 40 * done
    assert database.value(
        "SELECT sum(abalance) = (SELECT sum(delta) FROM pgbench_history) FROM pgbench_accounts"
    )


def test_a_server_with_the_wrong_certificate_is_refused(shop, database, tmp_path):
    add = psql("INSERT INTO customers (name) VALUES ('c')")
    result = shop(network={"ca_file": str(CA(tmp_path).file)}).run(add)
    assert "certificate is not trusted" in result.stderr
    assert names(database) == ["ada", "bo"]
    output(shop(), *add)
    assert names(database) == ["ada", "bo", "c"]


def test_the_password_is_nowhere_inside_and_the_server_is_out_of_reach(shop, database, fumehood_home):
    box, server = shop(READ), database.server
    script = r"""
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rs fake- "$HOME" /tmp /run .
        psql -X "$DATABASE_URL" -c '\conninfo' -c 'SHOW ALL' -c 'TABLE pg_stat_activity' -c 'TABLE customers'
        psql -X -d postgres -c 'SELECT 1'
    """
    result = box.run(["sh", "-c", script])
    assert f"DATABASE_URL=postgresql://app@db.fumehood.internal:5432/{database.name}\n" in result.stdout
    assert "ada" in result.stdout
    assert server.password not in result.stdout + result.stderr
    assert output(box, *psql("SELECT current_user"), "-Uadmin") == "app\n"
    direct = [*psql("SELECT 1"), "-w", "-h127.0.0.1", f"-p{server.port}", "-Uapp"]
    assert "no password supplied" in subprocess.run(direct, capture_output=True, text=True).stderr
    around = box.run(direct)
    assert around.exit_code == 2
    assert "no password supplied" not in around.stderr
    for folder, _, files in os.walk(fumehood_home):
        for path in filter(os.path.isfile, (os.path.join(folder, name) for name in files)):
            with open(path, "rb") as file:
                assert server.password.encode() not in file.read()
