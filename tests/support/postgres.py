"""A real PostgreSQL server on loopback, in a temporary folder. Its fixtures are in tests/gateway/conftest.py.

postgres    the server, shared by all tests: .port .password .url(database, user=, password=, host=, **query)
            .log(). Its certificate is from `ca`, for localhost, 127.0.0.1 and db.test.
            The roles `admin` (a superuser), `app`, `by_md5` and `by_cleartext` all have .password.
database    a new database that `app` owns, whose URL is in this process's environment as TEST_DATABASE_URL
            .name .url (by verified TLS) .direct_url (without); .sql(text, parameters=None) runs as `app`,
            outside any sandbox, and gives the rows; .value(text) gives the first column of the first row
            .policy(rules=None, settings={}, **sections) -> Policy, with the service "db" exposed as
            DATABASE_URL. Without `rules` every statement is allowed. .document(...) gives the dict.
"""

import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

import fumehood

# Debian keeps the server off PATH, and its psql there is a Perl script.
FOUND = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
BIN = Path(FOUND[-1]).resolve().parent if FOUND[-1] else None
NOBODY = 65534  # the server refuses to run as root
AS_NOBODY = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
PASSWORD = "fake-Pg4wT8nK2xRv6Qz"
SETTINGS = """
listen_addresses = '127.0.0.1'
port = {port}
unix_socket_directories = ''
ssl = on
ssl_cert_file = '{folder}/server.pem'
ssl_key_file = '{folder}/server.pem'
fsync = off
full_page_writes = off
synchronous_commit = off
autovacuum = off
jit = off
shared_buffers = 32MB
dynamic_shared_memory_type = mmap
"""
ACCESS = """
host all by_md5 127.0.0.1/32 md5
host all by_cleartext 127.0.0.1/32 password
host all all 127.0.0.1/32 scram-sha-256
"""
ROLES = f"""
CREATE ROLE app LOGIN PASSWORD '{PASSWORD}';
CREATE ROLE by_cleartext LOGIN PASSWORD '{PASSWORD}';
SET password_encryption = md5;
CREATE ROLE by_md5 LOGIN PASSWORD '{PASSWORD}';
"""


class Server:
    password = PASSWORD

    def __init__(self, ca):
        self.ca = ca
        self.numbers = itertools.count(1)
        with ExitStack() as stack:
            # Not under pytest's folder, which the server's user may not enter.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
            self.start(stack)
            self.close = stack.pop_all().close

    def start(self, stack):
        folder, data, root = self.folder, self.folder / "data", os.geteuid() == 0
        for name, content in (
            ("server.pem", self.ca.issue("localhost", "127.0.0.1", "db.test").read_text()),
            ("password", PASSWORD),
        ):
            (folder / name).write_text(content)
            (folder / name).chmod(0o600)
        for path in [folder, *folder.iterdir()] if root else []:
            os.chown(path, NOBODY, NOBODY)
        # With the signal, a test run that is killed leaves no server behind.
        run = ["setpriv", *(AS_NOBODY if root else []), "--pdeathsig=QUIT"]
        # initdb insists on a user with a name, so one without appears to it as nobody.
        named = any(account.pw_uid == os.geteuid() for account in pwd.getpwall())
        initdb = [*run, *([] if named else ["unshare", f"--map-user={NOBODY}"]), BIN / "initdb"]
        options = ["--no-sync", "--no-locale", "-EUTF8", "-Uadmin", "--pwfile=password", "-Ascram-sha-256"]
        with open(folder / "log", "ab") as log:
            how = {"cwd": folder, "env": {"PATH": os.environ["PATH"]}, "stdout": log, "stderr": log}
            assert subprocess.run([*initdb, *options, data], **how).returncode == 0, self.log()
            with socket.create_server(("127.0.0.1", 0)) as sock:
                self.port = sock.getsockname()[1]
            (data / "postgresql.conf").write_text(SETTINGS.format(port=self.port, folder=folder))
            (data / "pg_hba.conf").write_text(ACCESS)
            process = stack.enter_context(subprocess.Popen([*run, BIN / "postgres", "-D", data], **how))
        stack.callback(process.send_signal, signal.SIGQUIT)
        deadline = time.monotonic() + 60
        while "ready to accept connections" not in self.log():
            assert process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        subprocess.run([BIN / "psql", "-Xqc", ROLES, self.url("postgres", user="admin")], check=True)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def url(self, database, user="app", password=PASSWORD, host="127.0.0.1", **query):
        login = f"{quote(user, '')}:{quote(password, '')}"
        return f"postgresql://{login}@{host}:{self.port}/{database}?{urlencode(query)}".removesuffix("?")

    def sql(self, text, parameters=None, database="postgres", user="admin"):
        import psycopg  # the benchmarks use the server without it

        with psycopg.connect(self.url(database, user, sslmode="disable"), autocommit=True) as connection:
            cursor = connection.execute(text, parameters)
            return cursor.fetchall() if cursor.description else None


class Database:
    def __init__(self, server):
        self.server = server
        self.name = f"test{next(server.numbers)}"
        self.url = server.url(self.name, sslmode="verify-full")
        self.direct_url = server.url(self.name, sslmode="disable")
        server.sql(f"CREATE DATABASE {self.name} OWNER app")

    def close(self):
        self.server.sql(f"DROP DATABASE {self.name} WITH (FORCE)")

    def sql(self, text, parameters=None, user="app"):
        return self.server.sql(text, parameters, self.name, user)

    def value(self, text, parameters=None):
        return self.sql(text, parameters)[0][0]

    def document(self, rules=None, settings=None, **sections):
        service = {"protocol": "postgres", "secret": {"env": "TEST_DATABASE_URL"}, "expose": "DATABASE_URL"}
        return {
            **sections,
            "network": {"ca_file": str(self.server.ca.file), **sections.get("network", {})},
            "services": {"db": {**service, **(settings or {})}, **sections.get("services", {})},
            "rules": [{"name": "all", "effect": "allow", "action": "postgres:*"}] if rules is None else rules,
        }

    def policy(self, *args, **options):
        return fumehood.Policy.from_dict(self.document(*args, **options))
