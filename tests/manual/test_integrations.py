"""Scripts stand in for the models."""

import tempfile
from contextlib import closing
from importlib.util import find_spec

import pytest
from offline import TRACING
from servers import HttpServer

from examples import Reader

pytestmark = pytest.mark.once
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


def test_each_integration_runs_its_command_in_a_sandbox(workspace, tmp_path, need):
    need("curl")
    need(find_spec("deepagents") and find_spec("agents"), "the deepagents and openai-agents extras")
    (tmp_path / "models.py").write_text(MODELS)  # beside the examples' script
    (home := tmp_path / "home").mkdir()
    env = {"HOME": str(home)}
    env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", **dict.fromkeys(TRACING, "false")}
    with closing(HttpServer()) as site, tempfile.TemporaryDirectory(prefix="fh-") as short:
        replace = {
            '"PROVIDER:MODEL"': "__import__('models').chat()",
            'name="Programmer"': "name='Programmer', model=__import__('models').responses()",
            "/tmp/fumehood.sock": f"{short}/s",
            "5m &\n": "5m &\ntrap 'kill $!; wait' EXIT\n",  # so that the server ends even if curl fails
            "\nkill $!": " -fo served.json",
            "https://example.com": f"http://localhost:{site.port}",
            "example.com": f"localhost:{site.port}",
        }
        Reader(workspace, replace=replace, env=env).follow("docs/integrations.md")
    assert (workspace / "deep-agent").read_text() == (workspace / "openai-agent").read_text() == "fumehood\n"
    assert "deep-agent" in (workspace / "served.json").read_text()
    assert (workspace / "out/page.html").read_text() == "hello\n"
