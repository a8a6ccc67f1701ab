"""A user with an empty home, on a network where only the stand-ins for the models' APIs answer."""

import json
from contextlib import closing

import pytest
from agent_user import User
from certificates import CA
from model_apis import HOSTS, ModelApis
from own_network import own_network
from servers import HttpServer


@pytest.fixture
def network():
    with own_network() as listener_and_words:
        yield listener_and_words


@pytest.fixture
def ca(tmp_path_factory):
    return CA(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def model():
    return ModelApis()


@pytest.fixture
def api(network, ca, model):
    with closing(HttpServer(ca.server_context(*HOSTS), routes={"*": model}, listener=network[0])) as server:
        yield server


@pytest.fixture
def user(network, api, ca, repo, tmp_path_factory, fumehood_home, eventually, patience):
    """Has no login yet. The vendors' own host names lead to `api`."""
    top = tmp_path_factory.mktemp("u")
    (top / "home").mkdir()
    (top / "bin").mkdir()
    network_policy = {"ca_file": str(ca.file), "resolve": dict.fromkeys(HOSTS, "127.0.0.1")}
    (top / "policy.json").write_text(json.dumps({"network": network_policy}))
    env = {"PATH": f"{top}/bin:/usr/bin:/bin", "FUMEHOOD_HOME": str(fumehood_home)}
    return User(network[1], top, repo, env, eventually, patience)
