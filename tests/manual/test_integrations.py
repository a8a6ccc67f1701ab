"""Scripts stand in for the agents' programs and for the models. tests/integrations runs Codex itself."""

import tempfile
from contextlib import closing
from importlib.util import find_spec

import pytest
from certificates import CA
from offline import TRACING
from servers import HttpServer

from examples import ROOT, Reader

pytestmark = pytest.mark.once
KEY = "fake-4Hn8sWq1Zc6Vb3Ty9Lm2Xk7R"
MODELS = """
def chat():
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    class Scripted(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    call = {"name": "execute", "args": {"command": "hostname > deep-agent"}, "id": "1"}
    return Scripted(messages=iter([AIMessage("", tool_calls=[call]), "Done."]))

def responses():
    from agents.testing import ScriptedModel, assistant_message
    from openai.types.responses import ResponseFunctionShellToolCall as Call

    action = {"commands": ["hostname > openai-agent"]}
    call = Call(type="shell_call", id="s", call_id="c", status="completed", action=action)
    return ScriptedModel([[call], [assistant_message("Done.")]])
"""


@pytest.fixture
def api(tmp_path):
    """The providers' API, with copies of the example policies in `agents` that lead to it."""
    (tmp_path / "ca").mkdir()
    ca = CA(tmp_path / "ca")
    with closing(HttpServer(ca.server_context("api.test"))) as server:
        (copies := tmp_path / "agents").mkdir()
        for example in (ROOT / "examples/agents").iterdir():
            text = example.read_text()
            if service := {"codex": "openai", "claude-code": "anthropic"}.get(example.stem):
                text += f'[services.{service}]\nurl = "{server.url}"\n[network]\nca_file = "{ca.file}"\n'
                text += f'resolve = {{ "{server.host}" = "{server.address}" }}\n'
            (copies / example.name).write_text(text)
        yield server


def test_each_integration_runs_its_command_in_a_sandbox(workspace, tmp_path, api, need):
    need("curl")
    need(find_spec("deepagents") and find_spec("agents"), "the deepagents and openai-agents extras")
    (tmp_path / "models.py").write_text(MODELS)  # beside the examples' script
    (home := tmp_path / "home").mkdir()
    (workspace / "codex.sh").write_text(
        "test -s ~/.codex/config.toml && "
        f'curl -fsS -H "Authorization: Bearer $OPENAI_API_KEY" -d {{}} {api.url}/v1/responses'
    )
    (workspace / "claude.sh").write_text(
        f'curl -fsS -H "x-api-key: $ANTHROPIC_API_KEY" -d {{}} {api.url}/v1/messages'
    )
    env = {"HOME": str(home), "OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", **dict.fromkeys(TRACING, "false")}
    with closing(HttpServer()) as site, tempfile.TemporaryDirectory(prefix="fh-") as short:
        replace = {
            "examples/agents": tmp_path / "agents",
            "-- codex exec": "-- sh codex.sh",
            "-- claude -p": "-- sh claude.sh",
            '"PROVIDER:MODEL"': "__import__('models').chat()",
            'name="Programmer"': "name='Programmer', model=__import__('models').responses()",
            "/tmp/fumehood.sock": f"{short}/s",
            "5m &\n": "5m &\ntrap 'kill $!; wait' EXIT\n",  # so that the server ends even if curl fails
            "\nkill $!": " -fo served.json",
            "https://example.com": f"http://localhost:{site.port}",
            "example.com": f"localhost:{site.port}",
        }
        Reader(workspace, replace=replace, env=env).follow("docs/integrations.md")
    assert api.targets == ["/v1/responses", "/v1/messages"]
    assert all(KEY in str(request.headers) for request in api.requests)
    assert (workspace / "deep-agent").read_text() == (workspace / "openai-agent").read_text() == "fumehood\n"
    assert "codex.sh" in (workspace / "served.json").read_text()
    assert (workspace / "out/page.html").read_text() == "hello\n"
