import pytest


@pytest.fixture
def on_path(monkeypatch):
    return lambda *folders: monkeypatch.setenv("PATH", ":".join(map(str, folders)))


@pytest.fixture
def python(home, touch):
    return touch(home / ".local/share/uv/python/cpython-3.12", "bin/python3", "lib/python3.12/os.py")


def make_npm_prefix(folder):
    for name in ("bin", "lib/node_modules/agent"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "lib/node_modules/agent/index.js").touch(0o755)
    (folder / "bin/agent").symlink_to("../lib/node_modules/agent/index.js")


def make_venv(folder, interpreter):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to(interpreter)
    (folder / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\n")
    return folder


def test_version_managers_are_granted_without_credentials(plan, home, touch, on_path):
    node = ".nvm/versions/node/v22"
    touch(home, ".pyenv/shims/python", ".pyenv/versions/3/x", ".cargo/bin/rustup", ".cargo/credentials.toml")
    touch(home, ".rustup/toolchains/x", f"{node}/bin/node", f"{node}/lib/node_modules/x", f"{node}/etc/npmrc")
    touch(home, "scripts/deploy")
    wanted = [home / ".pyenv/shims", home / ".cargo/bin", home / node / "bin"]
    on_path(*wanted, home / "scripts", home / "absent", ".")
    planned = plan()
    assert planned.env["PATH"].split(":")[:4] == [*map(str, wanted), "/usr/local/bin"]
    assert (planned.env["PYENV_ROOT"], planned.env["RUSTUP_HOME"]) == (f"{home}/.pyenv", f"{home}/.rustup")
    for name in (".pyenv/versions", ".rustup/toolchains", f"{node}/lib"):
        assert planned.access(home / name) == "read"
    for name in (".cargo/credentials.toml", f"{node}/etc/npmrc", "scripts", "."):
        assert planned.access(home / name) is None


def test_the_workspaces_venv_gets_its_interpreter(plan, workspace, python):
    make_venv(workspace / ".venv", python / "bin/python3")
    planned = plan()
    assert (planned.access(python / "lib"), planned.access(workspace / ".venv/bin")) == ("read", "write")


def test_a_planted_venv_earns_no_grant(plan, workspace, outside, touch, on_path):
    touch(outside, "bin/python3")
    on_path(make_venv(workspace / ".venv", outside / "bin/python3") / "bin")
    assert plan().access(outside / "bin/python3") is None


def test_a_planted_symlink_on_path_earns_no_grant(plan, workspace, outside, python, on_path):
    venv = make_venv(outside / "venv", python / "bin/python3")
    (workspace / "env").symlink_to(venv)
    on_path(workspace / "env/bin")
    assert plan().access(venv / "bin") is None
    on_path(venv / "bin")
    assert plan().access(venv / "bin") == "read"


def test_tools_linked_from_local_bin_work_and_the_rest_of_local_stays_out(plan, home, python, touch, on_path):
    tool = touch(make_venv(home / ".local/share/uv/tools/ruff", python / "bin/python3"), "bin/ruff")
    touch(home, ".local/bin/uv", ".local/share/uv/credentials/x", ".local/share/keyrings/x")
    (home / ".local/bin/ruff").symlink_to(tool / "bin/ruff")
    on_path(home / ".local/bin")
    planned = plan()
    assert {planned.access(path) for path in (tool, python, home / ".local/bin/uv")} == {"read"}
    assert {planned.access(home / ".local/share" / name) for name in ("uv/credentials", "keyrings")} == {None}


def test_a_python_installed_into_local_does_not_bring_all_of_it(plan, home, workspace, touch):
    touch(home / ".local", "bin/python3", "lib/python3.12/os.py", "share/keyrings/x")
    make_venv(workspace / ".venv", home / ".local/bin/python3")
    planned = plan()
    assert planned.access(home / ".local/lib/python3.12") == "read"
    assert planned.access(home / ".local/share/keyrings") is None


@pytest.mark.parametrize("prefix", [".npm-global", ".local"])
def test_an_npm_prefix_gives_its_programs_and_packages_only(plan, home, touch, on_path, prefix):
    make_npm_prefix(touch(home / prefix, "lib/notes", "etc/npmrc"))
    on_path(home / prefix / "bin")
    planned = plan()
    names = ("bin/agent", "lib/node_modules/agent", "lib/notes", "etc/npmrc")
    assert [planned.access(home / prefix / name) for name in names] == ["read", "read", None, None]


def test_a_users_own_scripts_are_not_granted_for_lying_beside_npms(plan, home, touch, on_path):
    make_npm_prefix(touch(home, "bin/deploy"))
    on_path(home / "bin")
    assert plan().access(home / "bin/deploy") is None
    (home / "bin/deploy").unlink()
    assert plan().access(home / "bin/agent") == "read"


def test_node_modules_that_no_program_leads_to_earn_no_grant(plan, outside, touch, on_path):
    touch(outside, "bin/deploy", "lib/node_modules/private/index.js")
    on_path(outside / "bin")
    planned = plan()
    assert [planned.access(outside / name) for name in ("bin", "lib/node_modules")] == [None, None]


def test_an_npm_prefix_that_links_elsewhere_earns_no_grant(plan, home, outside, touch, on_path):
    touch(home / "npm", "bin/other", "lib/notes")
    (home / "npm/bin/agent").symlink_to("../lib/node_modules/canary")
    (home / "npm/lib/node_modules").symlink_to(outside)
    on_path(home / "npm/bin")
    assert plan().access(outside / "canary") is None
