"""pgbench's select-only script: direct, through PgBouncer and through a service.

A round is 2 s of simple queries on 8 connections, each with a new literal, and the figure is the inverse of
the rate. PgBouncer is in session mode. No contender uses TLS, and a statement that fails, fails the round.
"""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, closing
from functools import cache

import fumehood
from bench.harness import Comparison, spawn, succeeded
from bench.servers import free_port, listening
from tests.support.certificates import CA
from tests.support.postgres import AS_NOBODY, BIN, Server

PGBENCH = [f"{BIN}/pgbench", "--select-only", "--no-vacuum", "--client=8", "--time=2"]
PGBOUNCER = """
[databases]
postgres = host=127.0.0.1 port={server.port} user=admin password={server.password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = session
server_tls_sslmode = disable
"""


def microseconds_each(result):
    succeeded(result)
    return 1e6 / float(re.search(r"tps = ([\d.]+)", result.stdout)[1])


def outside(url):
    return microseconds_each(subprocess.run([*PGBENCH, url], capture_output=True, text=True))


def comparisons(folder):
    with ExitStack() as stack:

        def url(server):
            return server.url("postgres", "admin", sslmode="disable")

        @cache
        def server():
            if not BIN:
                raise RuntimeError("PostgreSQL's server is not installed")
            started = stack.enter_context(closing(Server(CA(folder))))
            spawn([BIN / "pgbench", "--initialize", url(started)])
            return started

        @cache
        def box():
            (folder / "url").write_text(url(server()))
            (folder / "url").chmod(0o600)
            service = {"protocol": "postgres", "secret": {"file": str(folder / "url")}}
            rule = {"name": "read", "effect": "allow", "action": "postgres:select", "resource": "db/public.*"}
            policy = fumehood.Policy.from_dict({"services": {"db": service}, "rules": [rule]})
            return stack.enter_context(fumehood.Sandbox(policy))

        @cache
        def pgbouncer():
            port, settings = free_port(), server().folder / "pgbouncer.ini"
            settings.write_text(PGBOUNCER.format(server=server(), port=port))
            settings.chmod(0o644)
            argv = [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "--quiet", settings]
            stack.enter_context(
                listening(["setpriv", *AS_NOBODY, *argv] if os.geteuid() == 0 else argv, port)
            )
            return f"postgresql://admin@127.0.0.1:{port}/postgres?sslmode=disable"

        contenders = {
            "fumehood": lambda: microseconds_each(box().run(PGBENCH)),
            "PgBouncer": lambda: outside(pgbouncer()),
            "direct": lambda: outside(url(server())),
        }
        yield Comparison("A statement of `pgbench -S`", contenders, {"PgBouncer": 3}, rounds=4, unit="µs")
