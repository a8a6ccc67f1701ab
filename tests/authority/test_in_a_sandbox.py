import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fumehood


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_only_what_the_rules_allow_reaches_the_server_and_the_remedy_works(server):
    url = f"http://api.test:{server.server_port}"
    rule = {"effect": "allow", "action": "http:POST", "when": {"json.n": {"max": 3}}, "only": ["json.n"]}
    policy = fumehood.Policy.from_dict(
        {
            "network": {"resolve": {"api.test": "127.0.0.1"}},
            "services": {"api": {"url": url}},
            "rules": [rule],
        }
    )
    with fumehood.Sandbox(policy) as box:

        def post(body, path="/x"):
            return box.run(["curl", "-s", "-H", "Content-Type: application/json", "-d", body, url + path])

        assert not post('{"n": 1}').denials
        for body in ('{"n": "1"}', '{"n": 1, "z": 1}', '{"n": 9, "n": 1}', "n=1"):
            assert post(body).denials
        assert post('{"n": 1}', "/x?n=9").denials
        assert post('{"n": 9}').denials[0].remedy.endswith("does not hold; widen it")  # no rule to paste
        remedy = box.run(["curl", "-s", url + "/x"]).denials[0].remedy
        assert server.bodies == ['{"n": 1}']
        box.update_rules(policy.merged(tomllib.loads(remedy.partition("\n")[2])))
        assert not box.run(["curl", "-s", url + "/x"]).denials
        assert post('{"n": 9}').denials
    assert server.bodies == ['{"n": 1}']
