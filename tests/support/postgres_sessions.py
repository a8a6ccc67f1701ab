"""PostgreSQL clients that run in the test. A relay inside the sandbox carries their bytes to the gateway."""

import os
import socket

import psycopg
from psycopg import errors

from fumehood.protocols.postgres import steps, wire

RELAY = """
import contextlib, os, socket, threading
def carry(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
listener = socket.socket(socket.AF_UNIX)
listener.bind("new")
listener.listen()
os.rename("new", ".s.PGSQL.5432")
while True:
    ends = listener.accept()[0], socket.create_connection(("db.fumehood.internal", 5432))
    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for pair in (ends, ends[::-1]):
        threading.Thread(target=carry, args=pair).start()
"""
TABLES = """
CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO t SELECT generate_series(1, 10);
CREATE TABLE kept (id int); INSERT INTO kept VALUES (1)
"""
Denied = errors.InsufficientPrivilege
SYNC = wire.SYNC


def rule(effect, *verbs, resource="db/public.t", **more):
    actions = [f"postgres:{verb}" for verb in verbs]
    name = "-".join([effect, *verbs]).replace("*", "all")
    return {"name": name, "effect": effect, "action": actions, "resource": resource, **more}


READ = [rule("allow", "select", resource="db/public.*")]
WORK = [*READ, rule("allow", "insert", "update", "delete")]
FIVE = {"name": "rows", "action": "postgres:*", "sum": "rows", "max": 5, "scope": "call"}


def bind(statement=b"", portal=b""):
    return wire.bind(steps.Bind(portal, statement, [], [], []))


def run(text):
    return wire.parse(b"", text) + bind() + wire.execute(b"")


class Raw:
    def __init__(self, sock, version=wire.VERSION):
        self.sock, self.file = sock, sock.makefile("rb")
        self.say(wire.message(b"-", version.to_bytes(4) + b"user\0app\0\0")[1:])
        self.greeting = self.answers

    def say(self, *messages, ready=1):
        """The kinds of the answers, with each error's SQLSTATE and each ReadyForQuery's status."""
        self.sock.sendall(b"".join(messages))
        told, self.answers = [], {}
        while ready and (head := self.file.read(5)):
            kind, body = head[:1].decode(), self.file.read(int.from_bytes(head[1:]) - 4)
            self.answers[kind] = body
            ready -= kind == "Z"
            detail = body.split(b"\0C")[1][:5] if kind == "E" else body if kind == "Z" else b""
            told.append(kind + detail.decode())
        return " ".join(told)

    def query(self, text):
        return self.say(wire.query(text))


class Way:
    """A sandbox, and ways into its service."""

    def __init__(self, stack, box, folder, name):
        self.stack, self.box, self.name = stack, box, name
        descriptor = os.open(folder, os.O_PATH)  # a socket's path must be short
        stack.callback(os.close, descriptor)
        self.folder = f"/proc/self/fd/{descriptor}"

    def connect(self, **options):
        options = {"dbname": self.name, "user": "app", "autocommit": True, **options}
        connection = psycopg.connect(host=self.folder, port=5432, **options)
        self.stack.callback(connection.close)
        return connection

    def socket(self):
        sock = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(20)
        sock.connect(self.folder + "/.s.PGSQL.5432")
        return sock

    def raw(self, **options):
        raw = Raw(self.socket(), **options)
        self.stack.callback(raw.file.close)
        return raw


def changed(database):
    return database.value("SELECT count(*) FROM t WHERE n <> 0")


def sleeping(database):
    here = "datname = current_database()"
    return database.value(f"SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND {here}")
