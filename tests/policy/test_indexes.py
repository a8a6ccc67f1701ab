import os
import random
import tomllib

import pytest

import fumehood
from fumehood.errors import PolicyError
from fumehood.policy import Policy, indexes


@pytest.fixture(autouse=True)
def put(tmp_path, monkeypatch):
    """Writes into a fake home, which is also the only place for system settings and programs."""
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "NPM_", "CARGO_", "RUSTUP_", "XDG_CONFIG")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin")
    monkeypatch.setattr(indexes, "ETC", f"{tmp_path}/etc")

    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    return write


def preset(name):
    policy = Policy.from_dict({"include": [f"preset:{name}"]})
    assert "canary" not in repr((policy, policy.env.set))
    return policy


def test_pip_uses_its_configured_indexes_without_their_credentials(put, monkeypatch):
    put("etc/pip.conf", "[global]\nindex-url = https://system.test\ntrusted-host = b.test")
    put(".config/pip/pip.conf", "[global]\nindex_url = https://me:canary@a.test/simple\n")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "http://b.test:81/?k=canary http://127.0.0.1:82")
    policy = preset("pip")
    assert policy.network.allow == ("a.test:443", "b.test:81", "localhost:82")
    assert policy.network.private == ("a.test", "b.test")
    assert policy.env.set == {
        "PIP_INDEX_URL": "https://a.test/simple",
        "PIP_EXTRA_INDEX_URL": "http://b.test:81/ http://127.0.0.1:82",
        "PIP_TRUSTED_HOST": "b.test",
    }
    assert "credentials" in policy.notes[0]


def test_pip_falls_back_to_its_own_default_and_ignores_the_current_folder(put, monkeypatch):
    index = pytest.importorskip("pip._internal.models.index").PyPI
    monkeypatch.chdir(put("project/pip.conf", "[global]\nindex-url = https://canary.test").parent)
    network = preset("pip").network
    assert (network.allow, network.private) == (
        (f"{index.netloc}:443", f"{index.file_storage_domain}:443"),
        (),
    )


def test_npm_uses_its_registries_without_their_tokens(put):
    put(
        ".npmrc",
        'registry="https://a.test/"\r\n@b:registry = https://u:${T}@b.test/\n//a.test/:_authToken=canary',
    )
    policy = preset("npm")
    assert policy.network.allow == ("a.test:443", "b.test:443")
    assert dict(policy.generated) == {
        policy.env.set["npm_config_globalconfig"]: "@b:registry=https://b.test/\n"
    }
    assert policy.notes


def test_cargo_follows_source_replacement(put):
    put(
        ".cargo/config.toml",
        'source.crates-io.replace-with = "m"\nsource.m.registry = "sparse+https://m.test/i/"\n'
        'registries.own = { index = "https://own.test/git", token = "canary" }',
    )
    policy = preset("cargo")
    assert set(policy.network.allow) == {"m.test:443", "own.test:443"}
    inside = tomllib.loads(policy.generated[0][1])["source"]
    assert inside[inside["crates-io"]["replace-with"]] == {"registry": "sparse+https://m.test/i/"}


def test_defaults_are_read_from_the_installation_or_refused(put):
    for tool in ("npm", "cargo"):
        with pytest.raises(PolicyError, match="no index is configured") as caught:
            preset(tool).require_runnable()
        assert "--allow" in caught.value.remedy
    put("bin/npm", "")
    put("lib/utils/config/definitions.js", "define('registry', {\n  default: 'https://n.test/',")
    put("bin/cargo", "\0sparse+https://index.c.test/\0")
    assert preset("npm").network.allow == ("n.test:443",)
    assert preset("cargo").network.allow == ("index.c.test:443", "*.c.test:443")


@pytest.mark.parametrize(
    ("tool", "name", "text"),
    [
        ("pip", ".pip/pip.conf", "canary"),
        ("pip", ".pip/pip.conf", "[global]\nindex-url = https://me:1/canary@a.test/"),
        ("npm", ".npmrc", "registry=https://a.test/${canary}/"),
        ("cargo", ".cargo/config.toml", "source = 'canary'"),
        ("cargo", ".cargo/config.toml", "canary"),
    ],
)
def test_broken_settings_are_refused_without_being_shown(put, tool, name, text):
    put(name, text)
    with pytest.raises(PolicyError) as caught:
        preset(tool)
    assert "canary" not in repr(caught.value)


def test_any_npmrc_gives_a_policy_or_a_policy_error(put):
    chance = random.Random(1)
    pieces = ["registry=", "@a:", "https://", "a.test", "u:canary@", *"\n/:[;'é"]
    for _ in range(300):
        put(".npmrc", "registry=https://" + "".join(chance.choices(pieces, k=chance.randrange(6))))
        try:
            assert preset("npm").network.mode == "proxy"
        except PolicyError as error:
            assert error.remedy


def test_generated_settings_can_be_read_inside(put, workspace):
    put(".cargo/config.toml", 'source.crates-io.replace-with = "m"\nsource.m.registry = "https://m.test/"')
    result = fumehood.run(["/bin/cat", "/.cargo/config.toml"], policy=preset("cargo"), workspace=workspace)
    assert "https://m.test/" in result.stdout


def test_apt_allows_this_machines_sources_without_credentials(put, tmp_path):
    assert (preset("apt").network.allow, preset("apt").network.mode) == ((), "proxy")
    put(
        "etc/apt/sources.list",
        "# deb http://no.test/ a b\ndeb [arch=any] https://me:canary@a.test/$(ARCH) a b",
    )
    put("etc/apt/sources.list.d/odd.list", "deb cdrom:[Disc]/ a b\ndeb https://me:1/canary@no.test/ a b\n")
    put("etc/apt/sources.list.d/old.list.save", "deb http://no.test/ a b")
    listed = put("mirrors", "# comment\nhttp://d.test/debian\tpriority:1\n")
    stanzas = f"URIs: http://b.test:81/x\n http://c.test mirror+file://{listed}\n\nEnabled: no\nURIs: http://no.test"
    put("etc/apt/sources.list.d/new.sources", stanzas)
    policy = preset("apt")
    assert policy.network.allow == ("a.test:443", "b.test:81", "c.test:80", "d.test:80")
    assert policy.network.private == ("a.test", "b.test", "c.test", "d.test")
    assert (len(policy.notes), policy.proxies, policy.env.set) == (2, (), {})
    assert str(listed) in policy.consulted


def test_apts_proxy_is_for_the_gateway_and_is_not_allowed_inside(put):
    put("etc/apt/sources.list", "deb http://a.test/ a b\ndeb http://b.test/ a b\ndeb https://c.test/ a b\n")
    put("etc/apt/apt.conf.d/10old.bak", 'Acquire::http::Proxy::a.test "http://no.test";')
    text = """// Acquire::http::Proxy "http://no.test";
        Acquire { http { Proxy "http://cache.test:3142/"; /* } */ Proxy::b.test "DIRECT"; }; };
        Acquire::https::Proxy "http://me:canary@other.test"; } } {"""
    put("etc/apt/apt.conf.d/20proxy", text)
    policy, cache = preset("apt"), "http://cache.test:3142"
    expected = dict.fromkeys(("*.debian.org:80", "*.ubuntu.com:80", "a.test:80"), cache) | {
        "b.test:80": "",
        "c.test:443": "",
    }
    assert dict(policy.proxies) == expected
    assert set(policy.network.allow) == {"a.test:80", "b.test:80", "c.test:443"}
    assert "https_proxy" in policy.notes[0]
