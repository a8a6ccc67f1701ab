"""Where the shipped profiles find the server that a key is for. Nothing is started."""

import pytest

from fumehood import FumehoodError

PROXY = "https://proxy.example.test/x"
LINE = f"GOOGLE_GEMINI_BASE_URL={PROXY}\n"


@pytest.fixture
def server(machine, set_up):
    def find(name, *args, **options):
        machine.script(f".local/bin/{name}")
        setup = set_up(name, args=args, GEMINI_API_KEY="fake", OPENAI_API_KEY="fake", **options)
        return setup.policy.services["gemini" if name == "gemini" else "openai"].url

    return find


@pytest.mark.parametrize("file", [".gemini/.env", ".env"])
def test_gemini_follows_the_users_own_dotenv_whatever_the_project_has(machine, server, file):
    (project := machine.home / "project").mkdir()
    (project / ".env").mkdir()
    assert "googleapis" in server("gemini", cwd=project)
    for line in (LINE, f'export GOOGLE_GEMINI_BASE_URL = "{PROXY}" # ours\r\n', f"{LINE[:-1]} # ours"):
        machine.write(file, f"A=b\n# GOOGLE_GEMINI_BASE_URL=https://old.test\n{line}")
        assert server("gemini", cwd=project) == PROXY
    machine.write("project/.gemini/.env", "GOOGLE_GEMINI_BASE_URL=https://generativelanguage.googleapis.com")
    assert server("gemini", cwd=project) == PROXY


@pytest.mark.parametrize("file", ["code/project/.env", "code/project/.gemini/.env", "code/.env"])
def test_a_server_in_a_dotenv_that_a_workload_could_write_is_refused(machine, server, file):
    project = machine.write("code/project/a", "").parent
    machine.write(file, LINE)
    with pytest.raises(FumehoodError, match=f"{file} names another server"):
        server("gemini", cwd=project)
    assert server("gemini", cwd=project, GOOGLE_GEMINI_BASE_URL=PROXY) == PROXY


def test_codex_follows_the_profile_in_use(machine, server):
    machine.write(".codex/work.config.toml", f'openai_base_url = "{PROXY}"')
    assert server("codex", "exec", "--", "-p", "work") == "https://api.openai.com"
    for args in (
        ["-p", "work"],
        ["exec", "--profile=work"],
        ["-pwork"],
        ["-c", f'openai_base_url="{PROXY}"'],
    ):
        assert server("codex", *args) == PROXY
    older = f'profile = "a"\nprofiles.a.openai_base_url = "{PROXY}"\nprofiles.b.model_provider = "azure"'
    machine.write(".codex/config.toml", older)
    assert server("codex") == PROXY
    for name, words in (("b", "another provider"), ("../work", "cannot name")):
        with pytest.raises(FumehoodError, match=words):
            server("codex", "-p", name)
    (link := machine.home / ".codex/linked.config.toml").symlink_to(machine.workspace / "codex.toml")
    with pytest.raises(FumehoodError, match=f"{link.name}' is refused"):
        server("codex", "-p", "linked")
