"""The interface beneath `Sandbox`, and the options that every `run` shares."""

import asyncio
import contextlib
import inspect
import pydoc

import pytest

import fumehood
from fumehood import AsyncSandbox, DeniedError, Policy, Pool, Sandbox, Store
from fumehood.api.launching import launch
from fumehood.api.options import RUN_OPTIONS
from fumehood.api.starting import LaunchSpec

RUNS = [fumehood.run, Sandbox.run, Sandbox.start, AsyncSandbox.run, Pool.run]


@pytest.mark.parametrize("function", RUNS, ids=lambda function: function.__qualname__)
def test_every_option_shows_in_the_signature_and_in_help(function):
    parameters = inspect.signature(function).parameters
    assert [parameters[name].default for name in RUN_OPTIONS] == [None] * 4
    assert "options" not in parameters
    assert "timeout: float | str | None = None" in pydoc.plain(pydoc.render_doc(function))
    assert f"def {function.__name__}(" in inspect.getsource(function)


def test_an_unknown_option_is_an_error_and_nothing_runs(workspace):
    async def in_async(method):
        async with AsyncSandbox.from_handle(launch(LaunchSpec(Policy(), workspace))) as box:
            await getattr(box, method)("touch ran", timout=1)

    with Sandbox(None, workspace) as box, Pool(None, workspace, size=0) as pool:
        for run in (box.run, box.start, pool.run, fumehood.run):
            with pytest.raises(TypeError, match="unexpected keyword argument 'timout'"):
                run("touch ran", timout=1)
        for method in ("run", "start"):
            with pytest.raises(TypeError, match="unexpected keyword argument 'timout'"):
                asyncio.run(in_async(method))
        assert not (workspace / "ran").exists()
        box.run(command="touch ran", timeout=10)
    assert (workspace / "ran").exists()


def test_a_plan_that_its_check_refuses_is_logged_and_leaves_no_stage(workspace):
    def refuse(plan):
        raise DeniedError(f"not in {plan.mode}", "choose another mode")

    policy = Policy.from_dict({"filesystem": {"mode": "staged"}})
    with pytest.raises(DeniedError, match="not in staged"):
        launch(LaunchSpec(policy, workspace, check_plan=refuse))
    [row] = Store().list()
    assert (row["status"], row["staged"]) == ("refused", False)


def test_a_sandbox_takes_its_variables_from_the_specification():
    policy = Policy.from_dict({"env": {"pass": ["STEP"]}})
    with launch(LaunchSpec(policy, environ={"PATH": "/usr/bin:/bin", "STEP": "given"})) as handle:
        assert not handle.has_run
        assert Sandbox.from_handle(handle).run("echo $STEP").stdout == "given\n"
        assert handle.has_run


@pytest.mark.parametrize("fails", [False, True])
def test_an_error_in_an_async_block_gives_background_work_no_time(fails, workspace):
    busy = "import time\nend = time.time() + 2\nwhile time.time() < end: pass\nopen('done', 'w')"

    async def block():
        async with AsyncSandbox(None, workspace) as box:
            await box.write_file("busy.py", busy)
            await box.run("python3 busy.py >/dev/null 2>&1 &")
            if fails:
                raise KeyError

    with contextlib.suppress(KeyError):
        asyncio.run(block())
    assert (workspace / "done").exists() != fails
