"""Real `fumehood serve` processes, which end with their test.

service(*options, tcp=False, policy=None) -> Service, serving `workspace`. `policy` is a dict.
    .url .socket .token .approver_token .process .log() .stop()
    .client, .approver, .anonymous    httpx clients with the run token, the approver token and neither
    .sandbox(**narrowing) -> its ID   .run(command, sandbox_id=None, **fields) -> the result
    .start(command, sandbox_id=None) -> the command's ID
shared      one default server on a Unix socket for a whole module; its workspace is .workspace
asking      (service, origin): a server on TCP, whose policy asks about each POST to the loopback `origin`
"""

import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from serving import Service


@pytest.fixture
def service(workspace):
    with ExitStack() as stack:
        yield lambda *options, **more: stack.enter_context(Service(workspace, *options, **more))


@pytest.fixture(scope="module")
def _module_server(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("workspace"), "--timeout", "60s") as server:
        yield server


@pytest.fixture
def shared(_module_server):
    yield _module_server
    for row in _module_server.client.get("/v1/sandboxes").json()["sandboxes"]:
        _module_server.client.delete(f"/v1/sandboxes/{row['id']}")


@pytest.fixture
def origin():
    """An HTTP server on loopback. `.seen` lists each request's method and path. `/never` gets no answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append((self.command, self.path))
            if self.path == "/never":
                self.rfile.read()
                return
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://api.test:{server.server_port}"
        server.policy = {
            "network": {"resolve": {"api.test": "127.0.0.1"}},
            "services": {"api": {"protocol": "http", "url": server.url}},
            "rules": [
                {"name": "read", "effect": "allow", "action": "http:GET"},
                {"name": "write", "effect": "ask", "action": "http:POST"},
            ],
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def asking(service, origin):
    return service(tcp=True, policy=origin.policy), origin
