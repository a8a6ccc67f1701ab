import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy


@pytest.fixture
def load(tmp_path):
    def write_and_load(**files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('_', '/')}.toml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return Policy.load(tmp_path / "top.toml")

    return write_and_load


def test_lists_add_up_the_including_file_wins_and_a_diamond_is_read_once(load, tmp_path):
    policy = load(
        top='include = ["a.toml", "sub/b.toml"]\nlimits.cpus = 1\nenv.pass = ["TOP"]',
        a='include = "base.toml"\nlimits = { cpus = 2, processes = 9 }',
        sub_b='include = "../base.toml"\nnetwork.ca_file = "ca.pem"',
        base='env.pass = ["BASE"]\nlimits.processes = 5',
    )
    assert (policy.limits.cpus, policy.limits.processes, policy.env.passed) == (1, 9, ("BASE", "TOP"))
    assert policy.network.ca_file == f"{tmp_path}/sub/ca.pem"
    assert policy.sources == tuple(f"{tmp_path}/{name}.toml" for name in ("top", "sub/b", "a", "base"))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"top": 'include = "a.toml"', "a": 'include = "./top.toml"'}, "includes itself"),
        ({"top": 'include = "a.toml"'}, "top.toml:1: include: .*no such policy file"),
        ({"top": 'include = "a.toml"', "a": "\nlimts = 1"}, "a.toml:2: limts"),
        ({"top": "include = [1]"}, r"include\[0\]: expected a string"),
        ({"top": "includes = []"}, "did you mean 'include'"),
        ({"top": 'include = "preset:pipp"'}, "did you mean 'pip'"),
        ({"top": 'include = "preset:github"\nnetwork.mode = "disabled"'}, "needs the proxy"),
        ({"top": 'include = "0.toml"'} | {str(n): f'include = "{n + 1}.toml"' for n in range(9)}, "levels"),
        (
            {"top": f"include = {[f'{n}.toml' for n in range(65)]}"} | dict.fromkeys(map(str, range(65)), ""),
            "64",
        ),
    ],
)
def test_a_wrong_include_is_refused_with_its_place(load, files, words):
    with pytest.raises(PolicyError, match=words):
        load(**files)


def test_one_key_of_a_preset_can_be_overridden(load, tmp_path):
    policy = load(top='include = "preset:anthropic"\nservices.anthropic.secret = { file = "key" }')
    service = policy.services["anthropic"]
    assert (service.secret.env, service.secret.file) == (None, f"{tmp_path}/key")
    assert (service.headers, service.expose) == ({"x-api-key": "{secret}"}, ("ANTHROPIC_API_KEY",))


def test_service_presets_allow_inference_and_nothing_else():
    policy = Policy.from_dict({"include": ["preset:github", "preset:anthropic", "preset:openai"]})
    assert [(rule.name, rule.action) for rule in policy.rules if rule.effect != "deny"] == [
        ("preset:anthropic", ("http:POST",)),
        ("preset:openai", ("http:POST",)),
    ]
    assert not any("*" in path for rule in policy.rules for path in rule.resource)
