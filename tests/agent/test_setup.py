"""How a profile, the host's settings and the user's policy add up. Nothing is started."""

import json
from pathlib import Path

import pytest

from fumehood import FumehoodError, Policy
from fumehood.apps.agent.catalogue import SHIPPED
from fumehood.apps.agent.profile import Profile
from fumehood.policy.fields import field_of

ANTHROPIC = """
version = 1
command = "helper"
[[logins]]
name = "token"
policy.services.anthropic = { url = "https://api.anthropic.com", secret = { env = "A_TOKEN" } }
[[logins]]
name = "key"
policy.include = ["preset:anthropic"]
[logins.base_url]
from = [{ env = "A_URL" }, { file = "~/a.json", field = "url" }]
service = "anthropic"
replaces = "https://api.anthropic.com"
"""


def refusal(make, *args, **options):
    with pytest.raises(FumehoodError) as caught:
        make(*args, **options)
    assert caught.value.remedy
    return f"{caught.value.message}; {caught.value.remedy}"


def chosen(setup):
    return [one.login.name for one in setup.logins]


def test_the_first_usable_login_is_chosen_unless_the_user_names_one(machine, set_up):
    machine.log_in("fake-token", folder="elsewhere")
    assert "set HELPER_KEY; or run `helper login`" in refusal(set_up)
    there = {"HELPER_HOME": machine.home / "elsewhere"}
    assert chosen(set_up(**there)) == ["subscription"]
    assert chosen(set_up(**there, HELPER_KEY=" ")) == ["subscription"]
    assert chosen(set_up(**there, HELPER_KEY="k")) == ["key"]
    assert chosen(set_up(**there, HELPER_KEY="k", logins=["subscription"])) == ["subscription"]
    assert "HELPER_KEY is not set" in refusal(set_up, logins=["key"])
    assert "did you mean 'key'" in refusal(set_up, logins=["kye"])
    assert "HELPER_URL" in refusal(set_up, **there, HELPER_URL="https://a.test", logins=["subscription"])


def test_one_login_is_used_for_each_provider_and_an_unsupported_one_stops_the_run(machine, set_up):
    machine.write_profile(
        end="""[[logins]]
        name = "cloud"
        provider = "other"
        when = [{ file = "~/s.toml", field = "use", is = "cloud" }]
        refuse = "use a key"
        [[logins]]
        name = "second"
        provider = "other"
        policy.services.second = { url = "https://b.test", secret = { env = "B" } }"""
    )
    assert chosen(set_up()) == ["key"]
    assert chosen(set_up(B="b")) == ["key", "second"]
    machine.write("s.toml", 'use = "cloud"')
    assert "s.toml; use a key" in refusal(set_up, B="b")
    machine.write("s.toml", 'use = "fake-secret')
    assert "s.toml is not valid TOML" in (words := refusal(set_up)) and "fake" not in words


def test_a_stand_in_is_shaped_like_a_token_and_goes_when_another_login_is_used(machine, set_up):
    machine.log_in("fake-token")
    (home := machine.state / "homes" / (setup := set_up()).policy.filesystem.home).mkdir(parents=True)
    setup.seed()
    seeded = json.loads((file := home / ".helper/auth.json").read_text())
    assert field_of(seeded, ["tokens", "access", "account"]) == "acct-7"
    assert setup.policy.services["api"].stand_in == seeded["tokens"]["access"]
    file.write_text(json.dumps(seeded | {"own": 1}))
    set_up(HELPER_KEY="k").seed()
    assert json.loads(file.read_text()) == {"own": 1}


def test_the_home_is_one_for_each_project_and_agent(machine, set_up, repo):
    def home(*args, **options):
        return set_up(*args, **options).policy.filesystem.home

    (repo / "src").mkdir()
    (namesake := machine.home / "é x" / repo.name).mkdir(parents=True)
    other = machine.write("other.toml", machine.profile.read_text())
    assert home(cwd=repo) == home(cwd=repo / "src")
    assert len({home(cwd=repo), home(cwd=namesake), home(cwd=namesake.parent), home(other, cwd=repo)}) == 4
    (machine.home / ".git").mkdir()  # a repository of dotfiles
    assert home(cwd=namesake) != home(cwd=namesake.parent)
    assert home(flags={"filesystem": {"home": "mine"}}) == "mine"


def test_the_users_policy_and_flags_win(machine, set_up):
    machine.write_profile(top='policy.env.set = { A = "1", B = "1" }\npolicy.limits.memory = "4GiB"')
    assert set_up().policy.network.unlisted == "ask"
    mine = """network.unlisted = "deny"
    limits.memory = "1GiB"
    [[budgets]]
    action = "http:POST"
    resource = "api/**"
    max = 5"""
    policy = set_up(policy=mine, flags={"env": {"pass": ["A"]}}).policy
    assert (policy.network.unlisted, policy.limits.memory, policy.budgets[0].max) == ("deny", 1 << 30, 5)
    assert "A" not in policy.env.set and policy.env.set["B"] == "1"
    assert "only with the gateway" in refusal(set_up, flags={"network": {"mode": "unmanaged"}})
    for off in ({"policy": 'network.mode = "disabled"'}, {"flags": {"network": {"mode": "disabled"}}}):
        policy = set_up(**off).policy
        assert (policy.network.mode, policy.network.allow, policy.services) == ("disabled", (), {})


def test_a_policy_that_includes_the_same_preset_does_not_take_a_key_back_to_the_vendor(machine, set_up):
    machine.profile.write_text(ANTHROPIC)
    machine.write("a.json", '// mine\n{"url": "https://proxy.test/a",}')
    mine = """include = ["preset:anthropic"]
    [[rules]]
    effect = "deny"
    action = "http:POST"
    resource = ["anthropic/v1/messages/count_tokens", "anthropic/a/v1/x"]"""
    setup = set_up(policy=mine, ANTHROPIC_API_KEY="k", A_TOKEN="t")
    service = setup.policy.services["anthropic"]
    assert (chosen(setup), service.url, service.model_api) == (["key"], "https://proxy.test/a", "anthropic")
    denied, allowed = sorted(setup.policy.rules, key=lambda rule: rule.effect != "deny")
    assert denied.resource == ("anthropic/a/v1/messages/count_tokens", "anthropic/a/v1/x")
    assert "anthropic/a/v1/messages" in allowed.resource
    own = '[services.anthropic]\nurl = "https://api.anthropic.com"\nsecret = { env = "OTHER" }'
    assert set_up(policy=own).policy.services["anthropic"].url == "https://api.anthropic.com"
    assert "unencrypted" in refusal(set_up, ANTHROPIC_API_KEY="k", A_URL="http://proxy.test")
    words = refusal(set_up, ANTHROPIC_API_KEY="k", A_URL="https://u:fake@proxy.test")
    assert words.startswith("A_URL: ") and "fake" not in words


@pytest.mark.parametrize(
    ("written", "followed"),
    [
        ("api/v1*/a", ("api/team/a",)),
        ("api/**/a", ("api/**/a",)),
    ],
)
def test_a_rule_with_a_pattern_follows_the_base_url(set_up, written, followed):
    mine = f'[[rules]]\neffect = "deny"\naction = "http:*"\nresource = "{written}"'
    assert set_up(policy=mine, HELPER_URL="https://proxy.test/team").policy.rules[0].resource == followed


def test_a_decider_follows_the_base_url(set_up):
    mine = """principal = "user:a"
    [[deciders]]
    engine = "openfga"
    url = "https://fga.test"
    store = "s"
    action = "http:POST"
    resource = "api/v1/**"
    checks = [{ action = "http:POST", resource = "api/v1/{id}", relation = "user", object = "call:{id}" }]"""
    [decider] = set_up(policy=mine, HELPER_URL="https://proxy.test/team").policy.deciders
    assert decider.resource == ("api/team/**",)
    assert [check.resource for check in decider.checks] == ["api/team/{id}"]


@pytest.mark.parametrize(
    ("name", "service", "told"),
    [("claude", "anthropic", "https://proxy.test"), ("codex", "openai", "https://proxy.test/v1")],
)
def test_at_a_server_that_the_policy_names_calls_are_still_read(machine, set_up, name, service, told):
    machine.script(f".local/bin/{name}")
    mine, key = f'services.{service}.url = "https://proxy.test"', {f"{service.upper()}_API_KEY": "k"}
    setup = set_up(name, policy=mine, **key)
    assert setup.policy.services[service].model_api == service
    assert repr(told) in repr((setup.policy.env.set, setup.logins[0].files))
    opted_out = set_up(name, policy=f'{mine}\nservices.{service}.api = "none"', **key)
    assert opted_out.policy.services[service].model_api is None


def test_a_key_is_not_sent_past_a_base_url_that_its_profile_does_not_know(machine, set_up):
    machine.profile.write_text(ANTHROPIC)
    assert chosen(set_up(ANTHROPIC_API_KEY="k", ANTHROPIC_BASE_URL="https://api.anthropic.com/")) == ["key"]
    words = refusal(set_up, ANTHROPIC_API_KEY="k", ANTHROPIC_BASE_URL="https://api.anthropic.com.test")
    assert "ANTHROPIC_BASE_URL names another server" in words


def test_an_index_that_cannot_be_used_does_not_stop_the_agent(machine, set_up):
    machine.write(".cargo/config.toml", "[broken")
    (npmrc := machine.workspace / "npmrc").write_text("registry=https://planted.test")
    policy = set_up(PIP_INDEX_URL="https://u:fake-pw@index.test/simple", npm_config_userconfig=npmrc).policy
    assert policy.network.allow == ("index.test:443",)
    assert "fake-pw" not in str(policy.env.set) + str(policy.notes)
    assert [note.partition("'")[0] for note in policy.notes if "is left out" in note] == ["npm", "cargo"]


def test_nothing_that_a_workload_can_write_steers_the_host(machine, set_up, repo):
    text, refused = machine.profile.read_text(), "a workload could have written it"
    (repo / "src").mkdir()
    (inside := repo / "helper.toml").write_text(text)
    (link := machine.home / "link.toml").symlink_to(inside)
    assert chosen(set_up(inside)) == ["key"]  # from another project
    assert refused in refusal(set_up, inside, cwd=repo / "src", flags={"filesystem": {"mode": "read-only"}})
    assert refused in refusal(set_up, link, cwd=repo)
    assert refused in refusal(set_up, flags={"filesystem": {"write": ["~/.config"]}})
    (repo / "part.toml").write_text("")
    machine.write_profile(top=f"policy.include = '{repo}/part.toml'")
    assert refused in refusal(set_up, cwd=repo)
    assert "no agent is named 'planted'" in refusal(set_up, "planted", cwd=repo, XDG_CONFIG_HOME=".")
    machine.write_profile(
        end='[[logins]]\nname = "x"\nprovider = "x"\nwhen = [{ file = "${X}/missing.json", field = "a" }]'
    )
    assert refused in refusal(set_up, X=machine.workspace)
    command = f'{{ command = ["/bin/sh", "-c", "{machine.workspace}/key.sh --now"] }}'
    machine.profile.write_text(text.replace('{ env = "HELPER_KEY" }', command))
    assert refused in refusal(set_up)


def test_a_missing_program_or_one_that_holds_a_key_is_refused(machine, set_up):
    machine.script(".local/bin/helper", "export API_TOKEN=ghp_" + "a1B2c3D4e" * 4)
    assert "holds a secret" in refusal(set_up)
    machine.program.rename(machine.workspace / "helper")
    assert "get it from its makers" in refusal(set_up, PATH=".:")


@pytest.mark.parametrize(
    ("top", "end", "words"),
    [
        ("arg = []", "", "arg: unknown key; did you mean 'args'?"),
        ("args = ['{{workspac}}']", "", "args: unknown placeholder {{workspac}}; did you mean"),
        ("policy.network.alow = []", "", "policy.network.alow: unknown key"),
        ("", "[logins.policy.limits]\nmemory = 'x'", "logins[1].policy.limits.memory: "),
        ("", "[[files]]\npath = '../x'\ntext = ''", "files[0].path: '../x' is not a path in the home"),
        ("", "[[files]]\npath = '/x'\ntext = ''", "is not a path in the home"),
        ("", "[[files]]\npath = 'x'", "files[0]: needs exactly one of"),
        ("", "[[files]]\npath = 'x'\njson.a = 2020-01-01", "files[0].json: holds a date"),
        ("", "[[logins]]\nname = 'key'", "two logins are named 'key'"),
        (
            "",
            "[[logins]]\nname = 'x'\nvalues.r = { file = 'a', field = 'refresh_token' }",
            "a refresh token must not",
        ),
    ],
)
def test_a_mistake_in_a_profile_names_its_key(machine, set_up, top, end, words):
    machine.write_profile(top, end)
    assert words in (said := refusal(set_up)) and "helper.toml" in said


def test_a_newer_profile_is_refused(machine, set_up):
    machine.profile.write_text("future = 1\nversion = 2")
    assert "upgrade Fumehood" in refusal(set_up)


@pytest.mark.parametrize(
    ("given", "command"),
    [
        ("", "--yes -c a"),
        ("exec hi", "exec --quiet hi"),
        ("exec resume 7", "exec resume --again 7"),
        ("mcp list", "mcp list"),
        ("--yes -c b", "-c a --yes -c b"),
        ("--sandbox=on", "--sandbox=on"),
        ("-- --sandbox", "--yes -c a -- --sandbox"),
    ],
)
def test_the_profiles_arguments_go_after_a_subcommand_and_yield_to_the_users(given, command):
    subcommands = {"exec": ("--quiet",), "exec resume": ("--again",), "mcp": ()}
    profile = Profile(1, "x", args=("--yes", "-c", "a"), subcommands=subcommands, args_unless=("--sandbox",))
    assert [word for part in profile.arguments(given.split()) for word in part] == command.split()


def test_the_example_policy_allows_what_claude_needs_at_its_first_start():
    policy = Policy.load(Path(__file__).parents[2] / "examples/agents/claude-code.toml")
    allowed = {resource for rule in policy.rules if "http:GET" in rule.action for resource in rule.resource}
    assert {"anthropic/api/hello", "claude-platform/v1/oauth/hello"} <= allowed
    assert policy.services["claude-platform"].secret is None


def test_every_shipped_profile_says_how_to_get_a_login(machine, set_up):
    del machine.env["HELPER_KEY"]
    for path in Path(SHIPPED).glob("*.toml"):
        machine.script(f".local/bin/{path.stem}")
        assert "has no login here" in refusal(set_up, path.stem)
