"""A preset's key, when a variable says that it is for another server. Nothing is started."""

import pytest

from fumehood import Policy, SetupError
from fumehood.planner.planner import make_plan


@pytest.mark.parametrize(
    ("name", "key", "variable", "usual"),
    [
        ("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com/"),
        ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com:443/v1"),
        ("openai", "OPENAI_API_KEY", "OPENAI_API_BASE", ""),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"),
        ("github", "GITHUB_TOKEN", "GITHUB_API_URL", "https://api.github.com"),
    ],
)
def test_a_key_for_another_server_does_not_go_to_the_vendor(fumehood_home, name, key, variable, usual):
    def plan(value, **service):
        policy = Policy().merged({"include": [f"preset:{name}"], "services": {name: service}})
        return make_plan(policy, None, str(fumehood_home), environ={key: "k", "OWN": "k", variable: value})

    for url in ("https://proxy.test/v1", "https://user:fake-pw@proxy.test", "proxy.test"):
        with pytest.raises(SetupError, match=f"{key} would go to .* {variable} names another") as caught:
            plan(url)
        assert "fake-pw" not in str(caught.value)
    assert plan(usual).services
    assert "proxy.test" in plan("https://proxy.test/v1", url="https://proxy.test").services[0]
    assert plan("https://proxy.test/v1", secret={"env": "OWN"}).services
