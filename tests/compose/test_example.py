"""examples/compartments, with a loopback server in place of the site."""

import http.server
import json
import shutil
import threading
import tomllib
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/compartments"


@pytest.fixture
def site():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>\n<title>Salt &amp; pepper</title>\n" + b"<p>text</p>\n" * 20000)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        server.asked, server.place = [], f"localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def example(site, tmp_path, need):
    need("curl")
    file = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("*.jsonl"))
    file /= "compose.toml"
    file.write_text(file.read_text().replace("https://", "http://").replace("example.com", site.place))
    return file


def test_the_example_saves_a_title(example, run_file):
    assert run_file(example).status == "finished"
    assert json.loads((example.parent / "out/titles.jsonl").read_text()) == {"title": "Salt & pepper"}


def test_each_part_lacks_the_powers_of_the_others(example, site, run_file, outside):
    """All three try the same things under the example's policies, so each is the others' control."""
    out = example.parent / "out"
    (out / "saved").write_text("saved\n")
    data = tomllib.loads(example.read_text())
    for name, compartment in data["compartments"].items():
        compartment["command"] = f"""exec 2> /dev/null
            curl -sf -o /dev/null http://{site.place}/{name} && echo network
            cat {out}/saved > /dev/null && echo read
            touch {out}/{name} && echo write
            cat {outside}/canary || cat {example}
            env | grep -o '^CHANNEL_[A-Z]*' | sort"""
    (tried := example.with_suffix(".json")).write_text(json.dumps(data))
    run = run_file(tried)
    assert run.said("fetcher") == ["network", "CHANNEL_PAGES"]
    assert run.said("parser") == ["CHANNEL_PAGES", "CHANNEL_TITLES"]
    assert run.said("writer") == ["read", "write", "CHANNEL_TITLES"]
    assert site.asked == ["/fetcher"]
    assert {path.name for path in out.iterdir()} - {".gitignore"} == {"saved", "writer"}
