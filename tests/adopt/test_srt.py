"""`init --from-srt`. The properties compare with a model of what srt's manual says that it allows."""

import ipaddress
import json
import os
import shutil
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from servers import HttpServer

from fumehood import Policy, PolicyError
from fumehood.apps.adopt.srt import convert
from fumehood.apps.adopt.srt_settings import LEFT_OUT, Settings
from fumehood.model import Action
from fumehood.planner.planner import make_plan
from fumehood.planner.view import View
from fumehood.policy.matching import Rulebook
from fumehood.protocols.addresses import is_public
from fumehood.workspace.files.host import within, within_any

EXAMPLE = Path(__file__).parents[2] / "examples/srt/srt-settings.json"
QUICK = settings(max_examples=100, suppress_health_check=list(HealthCheck))


@pytest.fixture
def converted(workspace, fumehood_home):
    def run(data):
        text = convert(Settings(data, "srt.json"), str(workspace), str(fumehood_home))
        assert all(" " <= char <= "~" for char in text.replace("\n", ""))
        return Policy.from_dict(tomllib.loads(text)), text.replace("\n#   ", " ")

    return run


@pytest.fixture
def adopt(cli, fh, tmp_path):
    """Converts on the command line, and gives a function that runs a script under the result."""

    def run(data):
        (tmp_path / "srt.json").write_text(json.dumps(data))
        done = cli("init", "--from-srt", tmp_path / "srt.json")
        assert done.returncode == 0, done.stderr
        (tmp_path / "policy.toml").write_text(done.stdout)
        return lambda script: fh("--policy", tmp_path / "policy.toml", "--", "sh", "-c", script)

    return run


def test_the_example_converts_and_confines(cli, fh, workspace):
    shutil.copy(EXAMPLE, workspace)
    (workspace / ".env").write_text("canary")
    (workspace / ".mcp.json").write_text("{}")
    done = cli("init", "--from-srt", "srt-settings.json", "policy.toml")
    assert done.returncode == 0 and "credentials.envVars API_TOKEN" in done.stderr
    script = "cat .env; echo $API_TOKEN; echo x > srt-settings.json; echo x > .mcp.json; echo x > new"
    ran = fh("--policy", "policy.toml", "--", "sh", "-c", script, env={"API_TOKEN": "canary"})
    assert "canary" not in ran.stdout and (workspace / "new").exists()
    assert (workspace / "srt-settings.json").read_text() == EXAMPLE.read_text()
    assert (workspace / ".mcp.json").read_text() == "{}"


@pytest.mark.once
def test_a_denied_port_stays_denied_beside_an_allowed_one(adopt):
    with closing(HttpServer(None)) as allowed, closing(HttpServer(None)) as denied:
        hosts = [f"localhost:{server.port}" for server in (allowed, denied)]
        run = adopt({"network": {"allowedDomains": hosts, "deniedDomains": [f"*:{denied.port}"]}})
        run("; ".join(f"curl -s http://{host}/" for host in hosts))
        assert (len(allowed.requests), len(denied.requests)) == (1, 0)


def test_a_denied_folder_with_the_workspace_reopened_still_works(adopt, tmp_path, workspace, outside):
    run = adopt({"filesystem": {"denyRead": [str(tmp_path)], "allowRead": ["."], "allowWrite": ["."]}})
    assert "canary-content" not in run(f"cat {outside}/canary; touch made").stdout
    assert (workspace / "made").exists()


@pytest.mark.once
def test_a_denied_file_that_is_missing_cannot_be_created(adopt, cli, workspace):
    run = adopt({"filesystem": {"allowWrite": ["."], "denyWrite": [".env"]}})
    assert run("touch .env").returncode == 0
    assert cli("apply", "last").returncode and not (workspace / ".env").exists()
    run("touch other")
    assert cli("apply", "last").returncode == 0 and (workspace / "other").exists()


def test_a_git_folder_above_the_workspace_is_not_made_writable(repo, fumehood_home):
    (repo / "part").mkdir()
    where = str(repo / "part"), str(fumehood_home)
    policy = Policy.from_dict(
        tomllib.loads(convert(Settings({"filesystem": {"allowWrite": ["."]}}, ""), *where))
    )
    assert [mount.target for mount in make_plan(policy, *where).mounts if mount.kind == "write"] == [where[0]]


def test_a_pattern_is_hidden_beyond_a_symlink_too(adopt, workspace, outside):
    (workspace / "link").symlink_to(outside)
    (outside / "plain").write_text("plain-content")
    run = adopt({"filesystem": {"allowWrite": [str(outside)], "denyRead": ["**/can*"]}})
    assert run("cat link/canary link/plain").stdout == "plain-content"


def test_a_search_that_stops_early_is_listed(converted, workspace, monkeypatch):
    (workspace / "a/b").mkdir(parents=True)
    data = {"filesystem": {"allowWrite": ["."]}}
    assert "stopped after" not in converted(data)[1]
    monkeypatch.setattr("fumehood.apps.adopt.srt_files.MAX_FOLDERS", 2)
    assert "built-in names stopped after 2 folders" in converted(data)[1]


def test_every_key_that_is_not_carried_over_is_listed(converted):
    data = {"network": {"deniedDomain": []}, "filesystem": {}, "credentials": {}, "novel": 1}
    for key in LEFT_OUT:
        section, _, name = key.rpartition(".")
        (data[section] if section else data)[name] = True
    _, text = converted(data)
    assert [key for key in (*LEFT_OUT, "novel") if f"# - {key}: " not in text] == []
    assert "did you mean network.deniedDomains?" in text


@pytest.mark.parametrize(
    ("key", "value", "kept"),
    [
        ("deniedResolvedAddresses", ["10.0.0.0/8", "fc00::/7"], True),
        ("deniedResolvedAddresses", ["8.0.0.0/8"], False),
        ("deniedDomains", ["https://b.test/"], False),
        ("httpProxyPort", 8080, False),
        ("parentProxy", {"http": "http://user:canary@proxy.test"}, False),
    ],
)
def test_a_denial_that_cannot_be_expressed_drops_the_allowance(converted, key, value, kept):
    policy, text = converted({"network": {"allowedDomains": ["a.test"], key: value}})
    assert policy.network.allow == (("a.test",) if kept else ())
    assert (f'# "a.test",  # narrowed by network.{key}' in text) != kept and "canary" not in text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"sandbox": {}}', "not srt settings"),
        ('{"network": []}', "network: expected an object"),
        ('{"filesystem": {"denyRead": ".env"}}', "filesystem.denyRead: expected a list"),
        ('{"credentials": {"files": [{"path": "a"}]}}', "credentials.files: expected objects"),
        (json.dumps({"network": {"deniedDomains": ["a"] * 1001}}), "over 1000 entries"),
    ],
    ids=range(7),
)
def test_bad_settings_are_refused_with_the_cause(tmp_path, workspace, fumehood_home, text, words):
    (tmp_path / "srt.json").write_text(text)
    with pytest.raises(PolicyError, match=words):
        convert(Settings.load(str(tmp_path / "srt.json")), str(workspace), str(fumehood_home))


HOSTS = ["a.test", "x.a.test", "y.x.a.test", "b.test", "8.8.8.8", "10.0.0.1", "[2001:4860::1]", "localhost"]
ENTRIES = st.builds(
    str.__add__,
    st.sampled_from([*HOSTS, "A.TEST", "*.a.test", "*.x.a.test", "127.0.0.1", "[::1]", "*"]),
    st.sampled_from(["", "", ":443", ":22"]),
)


def srt_matches(entries, host, port):
    def matches(name):
        return name in ("*", host) or (name.startswith("*.") and host.endswith(name[1:]))

    return any(matches(entry.lower().removesuffix(f":{port}")) for entry in entries)


@pytest.mark.once
@QUICK
@given(
    st.lists(ENTRIES, max_size=5),
    st.lists(ENTRIES, max_size=2),
    st.lists(st.sampled_from(["10.0.0.0/8", "8.8.0.0/16", "127.0.0.0/8", "::/0"]), max_size=1),
    st.lists(st.sampled_from(HOSTS), max_size=1),
)
def test_no_connection_is_allowed_that_srt_denies(converted, allowed, denied, ranges, by_path):
    network = {"allowedDomains": allowed, "deniedDomains": denied, "deniedResolvedAddresses": ranges}
    policy, _ = converted({"network": network | {"denyWrite": [f"{host}/admin/*" for host in by_path]}})
    rules = Rulebook(policy.rules, policy.network.allow)
    for host in HOSTS:
        for port in (22, 80, 443):
            if rules.decide(Action("net:connect", f"{host}:{port}")).effect == "allow":
                assert srt_matches(allowed, host, port) and not srt_matches(denied + by_path, host, port)
                named = filter(is_public, ("8.8.8.8", "10.0.0.1")) if host.endswith(".test") else []
                for address in ["127.0.0.1"] if host == "localhost" else named:
                    assert not srt_matches(denied, address, port)
                    assert not any(ipaddress.ip_address(address) in ipaddress.ip_network(r) for r in ranges)


FOLDERS = ["workspace", "workspace/src", "workspace/src/deep", "home", "home/data", "home/data/deep", "other"]
PLACES = st.sampled_from(
    [
        *("/", ".", "..", "src", "src/", "src/**", "src/deep", "src/file", "src/new", "new", "link"),
        *(
            "~",
            "~/data",
            "~/data/deep",
            "~/data/file",
            "~/data/new",
            "../other",
            "../other/new",
            "/usr/share",
        ),
    ]
)
PATTERNS = {"**/file": "/file", "**file": "/file", "src/fil[^x]": "/src/file", "src/*/file": "/src/deep/file"}
SOME = st.lists(PLACES, max_size=3)


@pytest.mark.once
@QUICK
@given(SOME, SOME, SOME, SOME, st.lists(st.sampled_from(sorted(PATTERNS)), max_size=1))
@example(["/"], ["."], ["."], [], [])
@example([], [], ["../other", "src"], ["../other/new", "src/new"], [])
def test_no_file_is_open_that_srt_closes(
    converted,
    tmp_path,
    workspace,
    fumehood_home,
    monkeypatch,
    deny_read,
    allow_read,
    write,
    deny_write,
    globs,
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in FOLDERS:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "file").touch()
    with suppress(FileExistsError):
        (workspace / "link").symlink_to(tmp_path / "other")

    def real(entries):
        return [os.path.realpath(workspace / os.path.expanduser(e.removesuffix("/**"))) for e in entries]

    lists = {"denyRead": deny_read + globs, "allowRead": allow_read, "allowWrite": write}
    policy, _ = converted({"filesystem": lists | {"denyWrite": deny_write}})
    view = View(make_plan(policy, str(workspace), str(fumehood_home)))
    paths = [f"{tmp_path}/{folder}/{name}" for folder in FOLDERS for name in ("file", "new")]
    for path in (*paths, "/usr/share/doc"):
        kind = view.place(path).mount.kind
        if kind in ("read", "system", "write", "stage") and os.path.exists(path):
            for denied in real(deny_read):
                reopened = [place for place in real(allow_read + write) if within(place, denied)]
                assert not within(path, denied) or within_any(path, reopened)
            assert not (within(path, str(workspace)) and path.endswith(tuple(map(PATTERNS.get, globs))))
        if kind == "write" or (kind == "stage" and not within_any(path, real(policy.filesystem.protect))):
            assert within_any(path, real(write)) and not within_any(path, real(deny_write))


TEXT = st.text(st.sampled_from('ab./*~[]:"\\\n\x1b\u202e\u00e9 #'), min_size=1, max_size=8).filter(str.strip)


@pytest.mark.once
@QUICK
@given(st.lists(st.lists(TEXT, max_size=2), min_size=6, max_size=6), TEXT)
def test_any_text_gives_a_policy_that_loads(converted, workspace, fumehood_home, lists, key):
    files = dict(zip(("denyRead", "allowRead", "allowWrite", "denyWrite"), lists, strict=False))
    network = {"allowedDomains": lists[4], "deniedDomains": lists[5]}
    policy, _ = converted({"filesystem": files, "network": network, key: 1})
    assert make_plan(policy, str(workspace), str(fumehood_home)).network != "unmanaged"
