"""A name on PATH runs the program that it runs outside, or says why it cannot."""

import os
import random
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import fumehood
from fumehood.planner import mise

CANARY = "canary-77c2"
LEVELS = pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
SYSTEM = "/usr/local/bin:/usr/bin:/bin"
# What asdf does with a shim: a variable, then the nearest version file, then the home's.
ASDF = """version=$ASDF_NODEJS_VERSION at=$PWD
for folder in $(while [ "$at" ]; do echo "$at"; at=${at%/*}; done) "$HOME"; do
    [ "$version" ] || ! [ -f "$folder/.tool-versions" ] || read -r _ version <"$folder/.tool-versions"
done
shift; exec "${ASDF_DATA_DIR:-$HOME/.asdf}/installs/nodejs/$version/bin/$@"
"""


def script(path, body, interpreter="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{body}\n")
    path.chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.fixture
def first(monkeypatch):
    return lambda *folders: monkeypatch.setenv("PATH", ":".join([*map(str, folders), SYSTEM]))


@pytest.fixture
def run(workspace):
    def inside(command, isolation="namespaces", at=workspace, **filesystem):
        policy = fumehood.Policy.from_dict({"isolation": isolation, "filesystem": filesystem})
        return fumehood.run(command, policy, workspace=at)

    return inside


@pytest.fixture
def same(run, workspace):
    def compare(command, at=workspace, **options):
        outside = subprocess.run(command, shell=True, cwd=at, capture_output=True, text=True)
        inside = run(command, at=at, **options)
        assert (inside.stdout, inside.exit_code) == (outside.stdout, 0), inside.stderr + outside.stderr
        return inside.stdout.strip()

    return compare


@pytest.fixture
def asdf(home, first):
    root = home / ".asdf"
    script(root / "shims/node", f'exec {script(root / "bin/asdf", ASDF)} exec node "$@"')
    for version in ("16", "18", "22"):
        script(root / f"installs/nodejs/{version}/bin/node", f"echo v{version}")
    (home / ".tool-versions").write_text("nodejs 22\n")
    first(root / "shims", root / "bin")
    return root


@LEVELS
def test_asdf_chooses_the_version_that_it_does_outside(asdf, same, tmp_path, monkeypatch, isolation):
    assert same("node --version", isolation=isolation) == "v22"
    (tmp_path / ".tool-versions").write_text("nodejs 18\n")
    assert same("node --version", isolation=isolation) == "v18"
    monkeypatch.setenv("ASDF_NODEJS_VERSION", "16")
    assert same("node --version", isolation=isolation) == "v16"


def test_asdf_works_in_a_named_home_and_leaves_its_own_choice_alone(asdf, same, run):
    assert same("node", home="kept") == "v22"
    run("rm ~/.tool-versions; echo nodejs 16 >~/.tool-versions", home="kept")
    assert run("node", home="kept").stdout == "v16\n"


def test_an_installed_version_comes_without_its_credentials(asdf, same, run):
    secret = script(asdf / "installs/nodejs/22/etc/npmrc", CANARY)
    assert same("node") == "v22"
    assert run(["cat", str(secret)]).stdout == ""


def test_a_planted_version_file_earns_no_grant(asdf, plan, tmp_path, outside):
    link(tmp_path / ".tool-versions", outside / "canary")
    assert plan().access(outside / "canary") is None


@LEVELS
def test_mise_chooses_as_outside_and_keeps_its_secrets(home, first, same, run, tool, monkeypatch, isolation):
    link(home / ".local/bin/mise", tool("mise"))
    data, project = home / ".local/share/mise", home / "code/project"
    project.mkdir(parents=True)
    for version in ("16.1.0", "18.1.0", "22.1.0"):
        script(data / f"installs/node/{version}/bin/node", f"echo v{version}")
    (home / ".config/mise").mkdir(parents=True)
    (home / ".config/mise/config.toml").write_text(f'[tools]\nnode = "22"\n[env]\nTOKEN = "{CANARY}"\n')
    for name, value in {"MISE_OFFLINE": "1", "MISE_TRUSTED_CONFIG_PATHS": str(home)}.items():
        monkeypatch.setenv(name, value)
    first(data / "shims", home / ".local/bin")
    subprocess.run(["mise", "reshim"], cwd=project, check=True)
    assert same("node", at=project, isolation=isolation) == "v22.1.0"
    if isolation == "namespaces":  # the other level can only refuse the file
        (home / "code/mise.toml").write_text(f'[tools]\nnode = "18"\n[env]\nKEY = "{CANARY}"\n')
        assert same("node", at=project) == "v18.1.0"
    (project / "mise.toml").write_text('[tools]\nnode = "16"\n')
    assert same("node", at=project, isolation=isolation) == "v16.1.0"
    seen = run(
        f"mise env; cat ../mise.toml {home}/.config/mise/* $MISE_CONFIG_DIR/*", isolation, project
    ).stdout
    assert "installs/node" in seen
    assert CANARY not in seen


def test_a_copy_of_mises_settings_is_valid_and_holds_only_versions():
    dice = random.Random(5)
    for _ in range(200):
        name = "".join(dice.choices('a"\\.é \t😀\x7f', k=dice.randrange(1, 6)))
        key = '"' + "".join(f"\\U{ord(letter):08x}" for letter in name) + '"'
        text = f"""[tools]\n{key} = [{key}, {{version = "1", postinstall = "{CANARY}"}}]
            "pipx:git+https://me:{CANARY}@git.test/x" = "1"\n[settings]\ngithub_token = "{CANARY}"\n"""
        assert tomllib.loads(mise.versions_only(text.encode()).decode()) == {
            "tools": {name: [name, {"version": "1"}]}
        }


@pytest.mark.parametrize(
    "folder",
    [
        *(".bun/bin", ".deno/bin", "go/bin", ".volta/bin", ".local/share/pnpm"),
        *(".sdkman/candidates/gradle/8/bin", ".local/share/mise/installs/node/22/bin"),
    ],
)
def test_what_an_installer_put_in_the_home_runs(home, first, same, folder):
    first(script(home / folder / "sort", "echo installed").parent)
    assert same("sort") == "installed"


def test_a_global_package_runs_with_its_dependencies(home, first, same):
    packages = home / ".bun/install/global/node_modules"
    script(packages / "library/index.sh", "echo library")
    link(home / ".bun/bin/tool", script(packages / "tool/cli.sh", f". {packages}/library/index.sh"))
    first(home / ".bun/bin")
    assert same("tool") == "library"


@LEVELS
def test_compiled_programs_run_and_the_users_scripts_say_why_not(home, first, same, run, isolation):
    script(home / "bin/deploy", f"echo {CANARY}")
    shutil.copy("/bin/sh", home / "bin/sort")
    first(home / "bin")
    assert same("sort -c 'echo compiled'", isolation=isolation) == "compiled"
    refused = run(f"deploy || cat {home}/bin/deploy", isolation)
    assert (refused.stdout, f"add --read {home}/bin\n" in refused.stderr) == ("", True)


def left_out(home):
    return script(home / "my scripts/sort", "echo mine").parent


def linked_out_of_sight(home):
    link(home / "code/bin/sort", script(home / "dotfiles/sort", "echo mine"))
    (home / "code/conda-meta").mkdir()
    return home / "code/bin"


def run_by_what_is_out_of_sight(home):
    (home / "shells").mkdir()
    return script(home / ".local/bin/sort", "echo mine", shutil.copy("/bin/sh", home / "shells/sh")).parent


def part_of_an_unknown_installation(home):
    script(home / "kit/bin/sort", f". {script(home / 'kit/lib/words', 'echo mine')}")
    return home / "kit/bin"


@LEVELS
@pytest.mark.parametrize(
    "make", [left_out, linked_out_of_sight, run_by_what_is_out_of_sight, part_of_an_unknown_installation]
)
def test_another_program_never_runs_in_the_place_of_a_withheld_one(home, first, run, same, make, isolation):
    first(make(home))
    for command in (["sort", "--version"], "sort --version", "env sort --version"):
        refused = run(command, isolation)
        assert (refused.stdout, refused.exit_code) == ("", 127)
    remedy = shlex.split(refused.stderr.partition("; add ")[2])
    assert same("sort", isolation=isolation, read=remedy[1::2]) == "mine"


def test_the_guard_in_front_of_git_does_not_run_another_git(home, first, run, repo):
    first(script(home / "bin/git", "echo mine").parent)
    assert "not granted" in run("git --version", at=repo).stderr


def test_a_hidden_program_is_not_replaced_by_the_next(home, first, run):
    first((program := script(home / ".local/bin/sort", "echo mine")).parent)
    assert "the policy hides" in run("sort --version", hide=[str(program)]).stderr


def test_an_earlier_program_still_wins_over_a_withheld_one(home, first, same):
    first(script(home / ".local/bin/sort", "echo first").parent, left_out(home))
    assert same("sort") == "first"


def test_entries_that_are_relative_or_made_during_the_run_count(workspace, first, run):
    script(workspace / "tools/sort", "echo relative")
    first("tools", workspace / "later")
    assert run("sort; mkdir later; cp tools/sort later/tac; tac").stdout == "relative\n" * 2


@LEVELS
def test_a_named_homes_local_bin_is_on_path(run, isolation):
    made = "mkdir -p ~/.local/bin; echo 'echo kept' >~/.local/bin/mine; chmod +x ~/.local/bin/mine"
    run(made, isolation, home="tools")
    assert run(["mine"], isolation, home="tools").stdout == "kept\n"


@LEVELS
def test_a_program_from_pip_install_user_finds_its_package(home, first, same, need, isolation):
    python = need("/usr/bin/python3")
    packages = subprocess.check_output([python, "-m", "site", "--user-site"], text=True).strip()
    script(Path(packages, "mine.py"), "print('imported')")
    first(script(home / ".local/bin/tool", "import mine", python).parent)
    assert same("tool", isolation=isolation) == "imported"


def test_a_version_file_above_a_repositorys_subfolder_counts_though_untracked(asdf, same, repo):
    (repo / ".tool-versions").write_text("nodejs 18\n")
    (repo / "part").mkdir()
    assert same("node", at=repo / "part") == "v18"


def test_any_name_in_a_folder_on_path_stays_text(home, first, run):
    folder, names = home / "it's $(odd)", ["esac", "a b", "*", "$(echo)", "it's", "-n"]
    for name in names:
        script(folder / name, "echo mine")
    shutil.copy("/bin/true", os.fsencode(folder) + b"/\xff")
    os.mkfifo(folder / "pipe")
    link(folder / "loop", "loop")
    link(folder / "far", script(home / "\x1b[2J/far", ""))
    first(folder)
    said = run(["sh", "-c", 'for name; do "$name"; done; far', "sh", *names]).stderr.splitlines()
    assert [line.partition(" was not run")[0] for line in said] == [f"fumehood: {n}" for n in (*names, "far")]
    assert all(line.isprintable() for line in said)


PASSWORD = f"<server><password>{CANARY}</password></server>"


@pytest.mark.parametrize(
    ("on_path", "file", "content"),
    [
        (".asdf/shims", ".asdf/installs/maven/3/conf/settings.xml", PASSWORD),
        (".asdf/shims", ".asdf/installs/maven/3/apache-maven-3/conf/settings.xml", PASSWORD),
        (".asdf/shims", ".asdf/installs/python/conda/condarc", CANARY),
        (".asdf/shims", ".asdf/plugins/own/.git/config", f"url = https://{CANARY}@git.test/own"),
        (".sdkman/candidates/maven/3/bin", ".sdkman/candidates/maven/3/conf/settings.xml", PASSWORD),
        (".pixi/bin", ".pixi/envs/tool/.condarc", CANARY),
        (".volta/bin", ".volta/tools/image/node/22/etc/npmrc", CANARY),
        (".local/share/pnpm", ".local/share/pnpm/global/5/.npmrc", CANARY),
        (".local/share/pnpm", ".local/share/pnpm/store/v3/files/00/another-projects", CANARY),
    ],
)
def test_a_managers_programs_come_without_its_credentials(home, first, same, run, on_path, file, content):
    (home / ".asdf/installs").mkdir(parents=True)
    first(script(home / on_path / "tool", "echo runs").parent)
    script(home / file, content)
    assert same("tool") == "runs"
    assert run(f"grep -rs {CANARY} {home}").stdout == ""


def test_mavens_own_settings_come_with_it(home, first, same):
    maven = home / ".sdkman/candidates/maven/3"
    script(maven / "conf/settings.xml", "<!-- <server>\n<password>example</password> -->")
    first(script(maven / "bin/mvn", f"cat {maven}/conf/settings.xml").parent)
    assert "example" in same("mvn")


@pytest.mark.parametrize("planted", ["bin", "bin/tool"])
def test_a_link_that_a_run_left_elsewhere_in_a_project_earns_no_grant(home, first, run, same, repo, planted):
    script(home / "kit/conda-meta/notes", f"echo {CANARY}")
    script(home / "kit/bin/tool", "echo runs")
    (repo / "part").mkdir()
    link(repo / planted, home / "kit" / planted)
    first(repo / "bin")
    assert run(f"cat {home}/kit/conda-meta/notes", at=repo / "part").stdout == ""
    link(home / "own" / planted, home / "kit" / planted)
    first(home / "own/bin")
    assert same("tool", at=repo / "part") == "runs"


def test_a_planted_link_on_path_does_not_list_the_folder_that_it_leads_to(home, workspace, first, run):
    script(home / "jobs" / CANARY, "")
    link(workspace / "bin", script(home / "jobs/sort", "").parent)
    first(workspace / "bin")
    result = run(f"grep -rs {CANARY} /etc/fumehood/tools; sort")
    assert (result.stdout, "sort was not run" in result.stderr) == ("", True)


def test_a_planted_link_is_not_taken_for_mises_settings(home, tmp_path, first, run):
    for name in ("shims", "installs"):
        (home / ".local/share/mise" / name).mkdir(parents=True)
    first(home / ".local/share/mise/shims")
    (tmp_path / ".mise.toml").write_text('[alias]\nnode = "own"\n')
    link(tmp_path / "mise.toml", script(home / "other.toml", f'[alias]\nlogin = "{CANARY}"'))
    assert run("cat /etc/fumehood/tools/mise-above/*").stdout == '[alias]\n"node" = "own"\n'


@pytest.mark.parametrize("line", [f"API_TOKEN={CANARY}", f"curl https://me:{CANARY}@x.test"])
def test_a_script_with_a_credential_is_withheld_among_installed_programs(home, first, same, run, line):
    own, linked = script(home / ".local/bin/deploy", line), script(home / "dotfiles/release", line)
    link(home / ".local/bin/release", linked)
    script(home / ".local/bin/tool", 'token=$(date); secret="$1"; echo installed')
    first(own.parent)
    assert same("tool") == "installed"
    assert CANARY not in run(f"cat {own} {linked} {own.parent}/release").stdout
    for name in ("deploy", "release"):
        assert "add --read" in run(name).stderr
    assert CANARY in run(f"cat {own}", read=[str(own)]).stdout
