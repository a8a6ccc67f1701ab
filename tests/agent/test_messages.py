"""What `fumehood agent` tells the person."""

import pytest

from fumehood import FumehoodError
from fumehood.cli.run import for_next_run
from fumehood.model import Denial


def test_the_summary_says_how_to_resume_and_leaves_caches_out(machine, repo):
    machine.write_profile(top='resume = ["--continue"]')
    (repo / ".git/info/exclude").write_text("__pycache__/\nnode_modules/\n")
    for name in ("__pycache__", "node_modules"):
        (repo / name).mkdir()
        (repo / name / "a").touch()
    said = machine.run("true", "--no-indexes", "--home", "mine", cwd=repo).stderr
    assert "`fumehood agent helper --home mine -- --continue`" in said
    assert "node_modules/" in said and "1 not checked" in said and "__pycache__" not in said
    assert f"network  {machine.api.url.partition('//')[2]}" in said


def test_the_help_has_an_agents_defaults(machine):
    words = " ".join(machine.fumehood("agent", "--help").stdout.split())
    assert "proxy (default)" in words and "ask (default)" in words and "deny (default)" not in words


@pytest.mark.parametrize("command", ['"python3 agent.py"', '["python3", "agent.py"]'])
def test_a_command_with_arguments_is_pointed_to_args(machine, set_up, command):
    with pytest.raises(FumehoodError) as caught:
        set_up(machine.write("m.toml", f"version = 1\ncommand = {command}"))
    assert "`args = " in caught.value.remedy


def test_a_script_that_lacks_its_neighbour_gets_a_hint_that_works(machine):
    module = machine.write(".helper/bin/parts.sh", "echo loaded")
    machine.write(".helper/bin/unrelated", "")
    machine.program.unlink()
    machine.script(".helper/bin/helper", '. "${0%/*}/parts.sh"')
    assert f"add --read {module}\n" in machine.run("").stderr
    assert machine.run("", "--read", module).stdout == "loaded\n"


def test_an_expired_login_is_named_by_its_file(machine):
    machine.log_in("fake-old-1Ab6", seconds=-5)
    said = machine.run("true").stderr
    assert "~/.helper/auth.json has a login that has expired" in said and "services." not in said


def test_the_version_needs_no_login(machine, set_up):
    for name in ("claude", "codex", "gemini", "opencode"):
        machine.script(f".local/bin/{name}", "echo 1.0")
        assert not set_up(name, args=["--version"]).policy.services
    done = machine.fumehood("agent", "claude", "--", "--version")
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr
    with pytest.raises(FumehoodError, match="no login"):
        set_up("claude", args=["-p", "--version"])


def test_a_remedy_is_for_the_next_run_once_the_sandbox_has_ended():
    remedy = "answer the question, and try again; to allow it, run `fumehood allow ag a.test:443`"
    denial = Denial("net:connect", "a.test:443", "unanswered", None, "", remedy)
    assert for_next_run(denial).remedy == "to allow it, add --allow a.test:443"


def test_a_python_script_on_the_path_finds_its_module_once_the_hint_is_followed(machine, need):
    need("python3")
    module = machine.write("bin/parts.py", "print('loaded')")
    machine.program.unlink()
    machine.write("bin/helper", "#!/usr/bin/python3\nimport parts\n").chmod(0o755)
    path = f"{module.parent}:{machine.env['PATH']}"
    with machine.start("agent", "helper", PATH=path) as child:  # which prints its own traceback
        assert f"add --read {module}\n" in child.communicate()[1]
    assert machine.run("", "--read", module, PATH=path).stdout == "loaded\n"
