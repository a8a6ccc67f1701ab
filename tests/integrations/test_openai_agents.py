"""The SDK's own runner and scripted model drive the executor. Tracing is off, so nothing is sent anywhere."""

import asyncio
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fumehood

EXAMPLE = Path(__file__).parents[2] / "examples/frameworks/openai_agents_shell.py"


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])


def scripted(*commands, **action):
    """A model that makes one shell call and then says "done"."""
    from agents.testing import ScriptedModel, assistant_message
    from openai.types.responses import ResponseFunctionShellToolCall

    call = ResponseFunctionShellToolCall(
        type="shell_call", id="s", call_id="c", status="completed", action={"commands": commands, **action}
    )
    return ScriptedModel([[call], [assistant_message("done")]])


def told(model):
    """What the model got back: one entry for each command."""
    return model.calls[-1].input[-1]["output"]


async def converse(box, model, **options):
    from agents import Agent, Runner, ShellTool

    from fumehood.integrations.openai_agents import ShellExecutor

    tool = ShellTool(executor=ShellExecutor(box, **options))
    await Runner.run(Agent(name="test", model=model, tools=[tool]), "go")
    return told(model)


def ask(model, policy=None, **options):
    with fumehood.Sandbox(fumehood.Policy.from_dict(policy or {})) as box:
        return asyncio.run(converse(box, model, **options))


def test_the_example_edits_the_workspace_and_nothing_else(workspace, outside, monkeypatch):
    monkeypatch.chdir(workspace)
    (workspace / ".env").write_text("canary-content")
    model = scripted("echo fixed > a.txt; cat a.txt", f"cat .env {outside}/canary; touch {outside}/new")
    assert asyncio.run(runpy.run_path(str(EXAMPLE))["work"]("Fix it", model)) == "done"
    edit, stray = told(model)
    assert edit["stdout"] == (workspace / "a.txt").read_text() == "fixed\n"
    assert "canary-content" not in str(stray)
    assert not (outside / "new").exists()


def test_commands_run_in_bash_in_order_and_a_failure_stops_none():
    first, second = ask(scripted("echo {1..3} > f; echo bad >&2; exit 3", "cat f"))
    assert first == {"stdout": "", "stderr": "bad\n", "outcome": {"type": "exit", "exit_code": 3}}
    assert second == {"stdout": "1 2 3\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}


@pytest.mark.parametrize(
    ("asked", "policy", "options"),
    [
        (1500, {}, {}),
        (10**400, {"limits": {"timeout": "1500ms"}}, {}),
        (600_000, {}, {"timeout": 1.5}),
        (None, {}, {"timeout": "1500ms"}),
    ],
    ids=["model", "policy", "executor", "unasked"],
)
def test_the_shortest_timeout_holds(asked, policy, options):
    model = scripted("echo begun; sleep 1000", "pgrep -c sleep", timeout_ms=asked)
    slow, after = ask(model, policy, **options)
    assert (slow["stdout"], slow["outcome"]) == ("begun\n", {"type": "timeout"})
    assert "timed out after" in slow["stderr"]
    assert after["stdout"] == "0\n"


@pytest.mark.parametrize(("asked", "most"), [(2000, 2000), (None, 30_000), (10**9, 30_000)])
def test_long_output_crowds_out_neither_a_denial_nor_the_next_command(asked, most):
    model = scripted("seq 100000; getent hosts other.test", "echo next", max_output_length=asked)
    loud, quiet = ask(model, {"network": {"mode": "proxy"}})
    assert loud["stdout"].startswith("1\n2\n")
    assert loud["stdout"].endswith("\n100000\n")
    assert "Denied: net:connect other.test" in loud["stderr"]
    assert "--allow" not in loud["stderr"]
    assert quiet["stdout"] == "next\n"
    assert len(loud["stdout"] + loud["stderr"] + quiet["stdout"]) <= most


@pytest.mark.parametrize("command", ["echo \0", "echo " + "x" * 3_000_000], ids=["nul", "huge"])
def test_a_command_that_cannot_be_run_is_an_answer_not_a_crash(command):
    bad, good = ask(scripted(command, "echo fine"))
    assert bad["outcome"]["exit_code"] in (125, 126)
    assert 0 < len(bad["stderr"]) < 500
    assert "may have ended" not in bad["stderr"]
    assert good["stdout"] == "fine\n"


def test_an_ended_sandbox_is_reported_to_the_model_and_the_user(caplog):
    with fumehood.Sandbox() as box:
        pass
    [answer] = asyncio.run(converse(box, scripted("true")))
    assert (answer["outcome"]["exit_code"], "Tell the user" in answer["stderr"]) == (125, True)
    assert "a shell call was not run" in caplog.text


def test_cancelling_the_run_kills_the_command():
    async def cancel():
        async with fumehood.AsyncSandbox() as box:
            run = asyncio.create_task(converse(box, scripted("sleep 1000")))
            await box.run("until pgrep -x sleep; do :; done", timeout=30)
            assert (await box.run("pgrep -cx sleep")).stdout == "1\n"
            run.cancel()
            with pytest.raises(asyncio.CancelledError):
                await run
            assert (await box.run("while pgrep -x sleep; do :; done", timeout=30)).status == "exited"

    asyncio.run(cancel())


def test_output_always_fits_and_is_whole_when_it_can_be():
    from fumehood.integrations.openai_agents import fit

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.integers(0, 200), st.integers(0, 200), st.integers(0, 50), st.integers(0, 500))
    def check(out, err, note, room):
        stdout, stderr = fit("1" * out, "2" * err, "3" * note, room)
        assert len(stdout + stderr) <= room
        assert stderr.count("3") == note or room <= note
        if out + err + note < room:
            assert (stdout, stderr.count("2")) == ("1" * out, err)

    check()


@pytest.mark.parametrize("options", [{"sandbox": "."}, {"timeout": "soon"}, {"max_output": 0}])
def test_a_wrong_argument_is_refused_at_once(options):
    from fumehood.integrations.openai_agents import ShellExecutor

    with pytest.raises(fumehood.PolicyError):
        ShellExecutor(**{"sandbox": fumehood.AsyncSandbox(), **options})


def test_a_missing_sdk_names_the_extra():
    code = "import sys; sys.modules['agents'] = None; import fumehood.integrations.openai_agents"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "'openai-agents>=" in done.stderr
