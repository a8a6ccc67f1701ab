"""`fumehood agent`, with a script in the agent's place."""

import json
import subprocess
from contextlib import closing

import pytest
from servers import HttpServer

ASK = "curl -s -d {{}} {url}/v1/messages"


def test_an_agent_works_with_its_key_outside_and_the_person_is_told_what_happened(machine, repo, need):
    need("curl")
    subprocess.run(["git", "config", "--remove-section", "user"], cwd=repo, check=True)
    machine.write(".gitconfig", "[user]\nname = Some One\nemail = one@example.test\n")
    url = machine.api.url
    script = f"env; {ASK.format(url=url)}; curl -s {url}/v1/keys; echo a > a.txt; git add .; git commit -qm A"
    done = machine.run(f"{script}; exit 3", "--json", cwd=repo, GIT_COMMITTER_NAME="Other")
    result = json.loads(done.stdout)
    assert done.returncode == result["exit_code"] == 3
    assert [(r.target, r.headers["authorization"]) for r in machine.api.requests] == [
        ("/v1/messages", "Bearer fake-key-5Tq8")
    ]
    assert "HELPER_KEY=fumehood-stand-in" in result["stdout"] and "fake-key" not in done.stdout + done.stderr
    log = subprocess.run(
        ["git", "log", "-1", "--format=%an %ae %cn"], cwd=repo, capture_output=True, text=True
    )
    assert log.stdout == "Some One one@example.test Other\n"
    for words in (
        f"may change {repo}",
        "key, from HELPER_KEY",
        "you are asked",
        "http:GET api/v1/keys",
        "a.txt",
    ):
        assert words in done.stderr
    assert f"fumehood undo {result['sandbox_id']}" in done.stderr
    assert machine.fumehood("undo", result["sandbox_id"], cwd=repo).returncode == 0
    assert not (repo / "a.txt").exists()


def test_a_long_list_of_changes_still_ends_with_how_to_undo(machine, repo):
    done = machine.run("touch $(seq 40); echo > .git/hooks/pre-commit", cwd=repo)
    *_, totals, last = lines = done.stderr.splitlines()
    assert len(lines) < 25 and "40 added" in totals and "fumehood undo" in last
    assert "wait for your review: .git/hooks/pre-commit" in done.stderr


def test_the_home_lasts_and_a_link_that_a_run_left_in_it_is_not_followed(machine, outside):
    machine.write_profile(end='[[files]]\npath = "d/canary"\ntext = "seeded"\nforce = true')
    assert machine.run(f"echo kept > ~/note; rm -r ~/d; ln -s {outside} ~/d").returncode == 0
    done = machine.run("cat ~/note ~/d/canary")
    assert done.stdout == "kept\nseeded"
    assert "~/d is not a folder" in done.stderr
    assert (outside / "canary").read_text() == "canary-content\n"


def test_a_subscription_is_reread_and_its_refresh_token_goes_nowhere(machine, need, eventually):
    need("curl")
    valid = {"Bearer fake-first-3Kd7"}
    machine.api.routes["*"] = lambda r: (
        (200, [], b"ok") if r.headers["authorization"] in valid else (401, [], b"no")
    )
    file = machine.log_in("fake-first-3Kd7")
    call = ASK.format(url=machine.api.url)
    script = f'cat ~/.helper/auth.json {file} >&2; while read _; do echo "$({call})"; done'
    with machine.start("agent", "helper", "--read", file.parent, "--", script) as child:

        def ask():
            child.stdin.write("\n")
            child.stdin.flush()
            return child.stdout.readline()

        assert ask() == "ok\n"
        valid.clear()
        assert "run `helper` outside" in ask()  # and not the 401, at which it would try to refresh
        valid.add("Bearer fake-second-8Wp2")
        before = machine.log_in("fake-second-8Wp2").read_bytes()
        eventually(lambda: ask() == "ok\n")
        _, err = child.communicate()
    assert child.returncode == 0
    assert '"account": "acct-7"' in err and "remedy: run `helper` outside" in err
    assert file.read_bytes() == before
    kept = b"".join(
        path.read_bytes() for name in ("logs", "homes") for path in files_in(machine.state / name)
    )
    assert b"fake-" not in kept + err.encode()
    assert "fake-refresh" not in str([(r.headers, r.body) for r in machine.api.requests])


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_an_expired_login_is_refused_with_the_way_to_renew_it(machine):
    machine.log_in("fake-old-1Ab6", seconds=-5)
    done = machine.run("touch ran", "--json")
    answer = json.loads(done.stdout)
    assert (answer["status"], answer["remedy"]) == ("refused", "run `helper` outside")
    assert "expired" in answer["error"] and not (machine.workspace / "ran").exists()


def test_a_key_for_another_server_goes_only_there(machine, need):
    need("curl")
    with closing(HttpServer(host="localhost")) as proxy:
        script = "curl -s -d {} $HELPER_URL/messages; curl -s $HELPER_URL/keys; "
        script += ASK.format(url=machine.api.url)
        machine.run(script, HELPER_URL=f"{proxy.url}/team/llm/")
    assert [(r.target, r.headers["authorization"]) for r in proxy.requests] == [
        ("/team/llm/messages", "Bearer fake-key-5Tq8")
    ]
    assert machine.api.connections == 0


# The file that is run, the link to it if there is one, and the folder to put on PATH.
INSTALLATIONS = {
    "npm prefix": (".npm-global/lib/node_modules/helper/cli", ".npm-global/bin/helper", ".npm-global/bin"),
    "nvm": (
        ".nvm/versions/node/v1/lib/node_modules/@x/h/bin/h",
        ".nvm/versions/node/v1/bin/helper",
        ".nvm/versions/node/v1/bin",
    ),
    "bun": (".bun/install/global/node_modules/helper/cli", ".bun/bin/helper", ".bun/bin"),
    "versions": (".local/share/helper/versions/1.0", ".local/bin/helper", ".local/bin"),
    "own folder": (".helper/bin/helper", None, None),
    "local": (".helper/local/node_modules/helper/cli", None, None),
}


@pytest.mark.parametrize("kind", INSTALLATIONS)
def test_the_program_runs_wherever_it_is_installed_and_the_logins_beside_it_stay_out(machine, kind):
    real, link, on_path = INSTALLATIONS[kind]
    machine.program.unlink()
    packages, is_package, _ = real.partition("node_modules")
    needed = machine.write(f"{packages}node_modules/other/index", "") if is_package else "/dev/null"
    program = machine.script(real, f'. {needed}; exec /bin/sh -c "$*"')
    if link:
        (machine.home / link).parent.mkdir(parents=True, exist_ok=True)
        (machine.home / link).symlink_to(program)
    if kind == "local":
        machine.script(".helper/local/helper", f'exec "{program}" "$@"')
    names = (
        ".helper/token",
        ".helper/local/token",
        ".local/share/helper/token",
        ".bun/token",
        ".npm-global/etc/npmrc",
    )
    logins = " ".join(str(machine.write(name, "fake-login")) for name in names)
    path = f"{machine.home / on_path}:" if on_path else ""
    done = machine.run(f"echo ran; cat {logins}", "--no-checkpoint", PATH=path + machine.env["PATH"])
    assert done.stdout == "ran\n", done.stderr


def test_the_profiles_are_listed_and_a_plan_is_shown_with_nothing_started(machine):
    machine.write(".config/fumehood/agents/broken.toml", "version = 1\ncomand = 'x'")
    (machine.workspace / "planted.toml").write_text(machine.profile.read_text())
    done = machine.fumehood("agent")
    assert "~/.local/bin/helper" in done.stdout and "planted" not in done.stdout
    assert "broken.toml:2: comand: unknown key; did you mean 'command'?" in done.stderr
    done = machine.fumehood("agent", "--json", "helper", "--explain", "--mode", "read-only", "--", "a b")
    assert json.loads(done.stdout)["services"]["api"]["secret"] == "env HELPER_KEY"
    assert "helper 'a b'" in done.stderr and "may only read" in done.stderr
    assert not (machine.state / "homes").exists()


@pytest.mark.parametrize("words", [("helper", "-p", "hi"), ("helper", "exec"), ("--", "helper")])
def test_the_agents_own_arguments_need_the_two_dashes(machine, words):
    done = machine.fumehood("agent", *words)
    assert done.returncode == 125 and "-- ARG..." in done.stderr


def test_no_run_can_change_the_users_profiles(machine):
    before, config = machine.profile.read_text(), machine.home / ".config"
    script = f"echo ok > {config}/other; echo > {machine.profile}; touch {machine.profile.parent}/new.toml"
    machine.fumehood("run", "--write", config, "--", "sh", "-c", script)
    assert (config / "other").exists()
    assert machine.profile.read_text() == before and not machine.profile.with_name("new.toml").exists()
