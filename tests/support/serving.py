"""A real `fumehood serve`, with clients for it. tests/service/conftest.py lists the members."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2 as httpx  # comes with the mcp extra

# The default is the server's 5 s, so a request could go out on a connection just as the server closes it.
LIMITS = httpx.Limits(keepalive_expiry=1)


class Service:
    token = "run-token-made-for-this-test"
    approver_token = "approver-token-made-for-this-test"

    def __init__(self, workspace, *options, tcp=False, policy=None, tokens=True):
        self.workspace = workspace
        self._private = tempfile.TemporaryDirectory(prefix="fh-")  # short, as a socket's path must be
        self.folder = folder = Path(self._private.name)
        self.socket = None if tcp else folder / "s"
        argv = ["--listen", "127.0.0.1:0"] if tcp else ["--socket", self.socket]
        for flag, token in (("token-file", self.token), ("approver-token-file", self.approver_token)):
            (folder / flag).touch(0o600)
            (folder / flag).write_text(token + "\n")
            argv += [f"--{flag}", folder / flag] if tokens else []
        if policy:
            (folder / "policy.json").write_text(json.dumps(policy))
            argv += ["--policy", folder / "policy.json"]
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fumehood", "serve", *map(str, [*argv, *options])],
                cwd=workspace,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        deadline = time.monotonic() + 60
        while not (found := re.search(r"listening on (\S+)\n", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                self.process.wait()
                raise AssertionError(f"the server did not start: {self.log()}")
            time.sleep(0.02)
        self.url = found[1] if tcp else "http://localhost"
        self.client, self.approver, self.anonymous = (
            httpx.Client(
                base_url=self.url,
                transport=httpx.HTTPTransport(
                    uds=self.socket and str(self.socket), verify=False, limits=LIMITS
                ),
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=60,
                trust_env=False,
            )
            for token in (tokens and self.token, self.approver_token, None)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in (self.client, self.approver, self.anonymous):
            client.close()
        self.process.terminate()
        self.process.send_signal(2)  # a second signal skips the grace
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            log = self.log()
            self._private.cleanup()
        assert "Traceback" not in log, log

    def log(self):
        return (self.folder / "log").read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def sandbox(self, **narrowing):
        response = self.client.post("/v1/sandboxes", json=narrowing)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def post(self, command, sandbox_id=None, **fields):
        path = f"/v1/sandboxes/{sandbox_id}/commands" if sandbox_id else "/v1/run"
        return self.client.post(path, json={"command": command, **fields})

    def run(self, command, sandbox_id=None, **fields):
        response = self.post(command, sandbox_id, **fields)
        assert response.status_code == 200, response.text
        return response.json()["result"]

    def start(self, command, sandbox_id=None, **fields):
        response = self.post(command, sandbox_id, wait=False, **fields)
        assert response.status_code == 200, response.text
        return response.json()["id"]

    def result(self, command_id):
        return self.client.get(f"/v1/commands/{command_id}", params={"wait": 30}).json()["result"]
