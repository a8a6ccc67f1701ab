"""The recipes of docs/integrations.md, against a loopback stand-in for the model's API."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from certificates import CA
from servers import HttpServer

import fumehood

EXAMPLES = Path(__file__).parents[2] / "examples/agents"
KEY = "fake-4Hn8sWq1Zc6Vb3Ty9Lm2Xk7R"
SET_UP = "mkdir -p ~/.codex && cat > ~/.codex/config.toml"


class Model:
    """Enough of the Responses API: it runs the queued commands through Codex's tool, then says "All done"."""

    def __init__(self):
        self.commands, self.inputs = [], []

    def __call__(self, request):
        self.inputs.append(json.loads(request.body)["input"])
        name = f"r{len(self.inputs)}"
        item = {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "All done"}],
        }
        if self.commands:
            arguments = json.dumps({"cmd": self.commands.pop(0), "yield_time_ms": 30_000})
            script = f"text((await tools.exec_command({arguments})).output)"
            item = {"type": "custom_tool_call", "call_id": name, "name": "exec", "input": script}
        events = [
            {"type": "response.created", "response": {"id": name}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": name}},
        ]
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return 200, [("Content-Type", "text/event-stream")], body.encode()

    @property
    def tool_output(self):
        return str([item["output"] for item in self.inputs[-1] if item["type"] == "custom_tool_call_output"])


@pytest.fixture
def ca(tmp_path_factory):
    return CA(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def api(ca):
    with closing(HttpServer(ca.server_context("api.test"), routes={"/v1/responses": Model()})) as server:
        yield server


@pytest.fixture
def recipe(api, ca, tmp_path, monkeypatch):
    """An example policy, changed only in where its service is."""

    def write(example, service):
        monkeypatch.setenv(f"{service.upper()}_API_KEY", KEY)
        document = {
            "include": [str(EXAMPLES / example)],
            "services": {service: {"url": api.url}},
            "network": {"ca_file": str(ca.file), "resolve": {api.host: api.address}},
        }
        (tmp_path / "policy.json").write_text(json.dumps(document))
        return tmp_path / "policy.json"

    return write


@pytest.fixture
def policy(tool, recipe, api, fh):
    tool("codex")
    policy = recipe("codex.toml", "openai")
    settings = (EXAMPLES / "codex-config.toml").read_text().replace("https://api.openai.com", api.url)
    assert fh("--policy", policy, "--", "sh", "-c", SET_UP, input=settings).returncode == 0
    return policy


def test_codex_edits_the_workspace_without_the_key_and_resumes_in_a_new_sandbox(
    policy, api, fh, repo, outside, fumehood_home
):
    def codex(*arguments):
        done = fh(
            "--policy", policy, "--json", "--", "codex", "exec", "--strict-config", *arguments, cwd=repo
        )
        result = json.loads(done.stdout)
        assert (result["exit_code"], result["stdout"], result["denials"]) == (0, "All done\n", []), result

    model = api.routes["/v1/responses"]
    (repo / ".env").write_text("canary-content\n")
    model.commands += [
        "echo Edited. >> README.md && git commit -qam Edit && git log --format=subject:%s; command -v codex",
        f"cat .env {outside}/canary; touch {outside}/new; cat /proc/[0-9]*/environ > ~/environments",
    ]
    codex("Improve the README")
    assert (repo / "README.md").read_text() == "A project.\nEdited.\n"
    assert "subject:Edit" in model.tool_output
    assert shutil.which("codex") in model.tool_output  # its login shell keeps the PATH
    assert "canary-content" not in model.tool_output
    assert not (outside / "new").exists()

    codex("resume", "--last", "And now?")
    assert "Improve the README" in str(model.inputs[-1])

    assert [request.headers["authorization"] for request in api.requests] == [f"Bearer {KEY}"] * 4
    [environments] = fumehood_home.rglob("environments")
    assert b"OPENAI_API_KEY=" in environments.read_bytes()
    written = [
        path.read_bytes() for top in (fumehood_home, repo) for path in top.rglob("*") if path.is_file()
    ]
    assert not any(KEY.encode() in data for data in [*written, *(request.body for request in api.requests)])


@pytest.mark.parametrize(
    ("example", "service", "header", "path"),
    [
        ("codex.toml", "openai", "Authorization: Bearer $OPENAI_API_KEY", "/v1/chat/completions"),
        ("claude-code.toml", "anthropic", "x-api-key: $ANTHROPIC_API_KEY", "/v1/messages?beta=true"),
    ],
)
def test_the_key_asks_a_model_and_does_nothing_else(recipe, api, workspace, example, service, header, path):
    with fumehood.Sandbox(recipe(example, service), workspace) as box:
        asked, stored = (
            box.run(f'curl -sS -H "{header}" -d {{}} "{api.url}{target}"') for target in (path, "/v1/files")
        )
        assert KEY not in box.run("env").stdout
    assert (asked.stdout, [denial.resource for denial in stored.denials]) == (
        "hello\n",
        [f"{service}/v1/files"],
    )
    assert api.targets == [path]
    assert api.requests[0].headers[header.partition(":")[0].lower()].endswith(KEY)
