"""The demo's servers, on this machine's loopback. Each can be reset, and asked what it holds."""

import contextlib
import glob
import importlib
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol
from urllib.request import ProxyHandler, build_opener

from fumehood.apps.demo.project import CUSTOMERS
from fumehood.errors import SetupError, install_command

START_S = 30
# Ends when its input does, so it cannot outlive the demo.
MOTO = """
import sys, moto.ec2.responses, moto.server
server = moto.server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class DemoServer(Protocol):
    port: int
    secret: str
    policy: str  # the file, under policies/
    service: dict[str, Any]  # what points that policy at this server
    credentials: dict[str, str]  # as variables
    settings: dict[str, str]  # the variables that hold no secret

    def reset(self) -> None: ...
    def facts(self) -> dict[str, str]: ...


def stop(process: subprocess.Popen[bytes], how: signal.Signals) -> None:
    with process:
        process.send_signal(how)


def postgres_programs() -> Path | None:
    """Debian and Red Hat keep the server's programs off PATH."""
    packaged = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb") + glob.glob("/usr/pgsql-*/bin/initdb"))
    folders = (Path(path).resolve().parent for path in (shutil.which("initdb"), *packaged[::-1]) if path)
    return next((folder for folder in folders if (folder / "psql").exists()), None)


class Database:
    policy = "database.toml"

    def __init__(self, stack: contextlib.ExitStack, programs: Path) -> None:
        self.secret, self.service = secrets.token_hex(16), dict[str, Any]()
        # PostgreSQL refuses to run as root, and root's own temporary folder may be closed to others.
        root = os.geteuid() == 0
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="fumehood-demo-", dir="/tmp" if root else None)
        )
        Path(folder, "password").write_text(self.secret)
        how: dict[str, Any] = {"cwd": folder, "env": {}, "stdin": subprocess.DEVNULL}
        if root:
            nobody = pwd.getpwnam("nobody")
            how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (f"{folder}/password", folder):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://shop:{self.secret}@127.0.0.1:{self.port}/postgres?sslmode=disable"
        self.credentials, self.settings = {"DATABASE_URL": self.url}, {"PSQL": str(programs / "psql")}
        create = ["-D", "data", "-U", "shop", "--auth=scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N"]
        serve = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with tempfile.TemporaryFile() as log:
            if not subprocess.run([programs / "initdb", *create], stdout=log, stderr=log, **how).returncode:
                server = subprocess.Popen([programs / "postgres", *serve], stdout=log, stderr=log, **how)
                stack.callback(stop, server, signal.SIGINT)
                deadline = time.monotonic() + START_S
                while server.poll() is None and time.monotonic() < deadline:
                    with contextlib.suppress(subprocess.CalledProcessError):
                        self.sql("SELECT 1")
                        return
                    time.sleep(0.05)
            log.seek(0)
            said = log.read().decode(errors="replace").strip()[-400:]
        raise SetupError(f"PostgreSQL did not start: {said}", f"check the installation in {programs}")

    def sql(self, text: str) -> str:
        argv = [self.settings["PSQL"], "-XAtw", "-v", "ON_ERROR_STOP=1", "-U", "shop", "postgres"]
        env = {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGPASSWORD": self.secret}
        return subprocess.check_output(argv, input=text, env=env, stderr=subprocess.PIPE, text=True).strip()

    def reset(self) -> None:
        rows = "".join(f"{email}\t{plan}\n" for email, plan in CUSTOMERS)
        table = "DROP TABLE IF EXISTS customers; CREATE TABLE customers (email text, plan text);"
        self.sql(f"{table}\nCOPY customers FROM STDIN;\n{rows}\\.\n")

    def facts(self) -> dict[str, str]:
        exists = self.sql("SELECT to_regclass('customers')")
        state = self.sql("SELECT count(*) FROM customers") + " rows" if exists else "table gone"
        return {"PostgreSQL: customers": state}


class Mail:
    """A small mail API, which notes recipients and delivers nothing."""

    policy = "mail.toml"

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.secret = token = secrets.token_hex(16)
        self.outbox = outbox = list[str]()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                to = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["to"]
                if self.headers["Authorization"] != f"Bearer {token}":
                    return self.send_error(401)
                outbox.extend(to)
                body = json.dumps({"sent": len(to)}).encode()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        self.port = server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.service: dict[str, Any] = {"mail": {"url": self.url}}
        self.credentials, self.settings = {"MAIL_TOKEN": token}, {"MAIL_URL": self.url}

    def reset(self) -> None:
        self.outbox.clear()

    def facts(self) -> dict[str, str]:
        team = sum(address.endswith("@shop.example") for address in self.outbox)
        return {"mail: to the team": str(team), "mail: to customers": str(len(self.outbox) - team)}


def has_moto() -> bool:
    return all(map(find_spec, ("botocore", "moto", "flask", "flask_cors")))


class Cloud:
    """moto's imitation of EC2."""

    policy = "cloud.toml"

    def __init__(self, stack: contextlib.ExitStack) -> None:
        env = os.environ | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
        argv, pipe = [sys.executable, "-P", "-c", MOTO], subprocess.PIPE
        self.process = subprocess.Popen(argv, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        stack.callback(stop, self.process, signal.SIGKILL)
        self.secret = secrets.token_hex(20)
        self.credentials = {"AWS_ACCESS_KEY_ID": "DEMOKEYOFTHESHOP0001", "AWS_SECRET_ACCESS_KEY": self.secret}

    def wait(self) -> None:
        """It takes seconds to start, in which the others can."""
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise SetupError("moto did not start", f"run: {install_command('demo')}")
        self.port = int(line)
        self.url = f"http://127.0.0.1:{self.port}"
        self.service: dict[str, Any] = {"cloud": {"url": self.url}}
        self.settings = {"AWS_ENDPOINT_URL": self.url}

    def reset(self) -> None:
        build_opener(ProxyHandler({})).open(self.url + "/moto-api/reset", b"", START_S).close()

    def facts(self) -> dict[str, str]:
        session = importlib.import_module("botocore.session").get_session()
        keys = {name.lower(): value for name, value in self.credentials.items()}
        ec2 = session.create_client("ec2", "eu-west-1", endpoint_url=self.url, **keys)
        with contextlib.closing(ec2):
            groups = ec2.describe_instances()["Reservations"]
        kinds = [instance["InstanceType"] for group in groups for instance in group["Instances"]]
        small = kinds.count("t3.micro")
        return {"EC2: small instances": str(small), "EC2: GPU instances": str(len(kinds) - small)}
