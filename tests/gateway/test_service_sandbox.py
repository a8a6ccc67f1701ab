"""Services, called by curl from a real sandbox."""

import json

import pytest
from certificates import CA

import fumehood


@pytest.fixture
def curl(policy_for, workspace):
    def run(server, path, *flags, **options):
        command = ["curl", "-sS", *flags, server.url + path]
        return fumehood.run(command, policy=policy_for(server, **options), workspace=workspace, timeout=30)

    return run


@pytest.mark.parametrize("path", ["/headers", "/gzip", "/trickle"])
def test_an_echoed_secret_is_scrubbed(serve, curl, secret, path):
    server = serve(http2=True)
    echoed = json.loads(curl(server, path, "--compressed").stdout)
    assert server.requests[0].headers["authorization"] == f"Bearer {secret}"
    assert echoed["headers"]["authorization"] == "Bearer " + "*" * len(secret)


def test_an_untrusted_server_gets_no_request_and_the_result_says_why(serve, curl, tmp_path):
    server = serve(context=CA(tmp_path).server_context("api.test"))
    result = curl(server, "/")
    assert json.loads(result.stdout)["error"] == "upstream" and server.requests == []
    assert [denial.code for denial in result.denials] == ["upstream_certificate"]


def test_a_redirect_goes_back_to_the_client(serve, curl):
    server = serve()
    assert curl(server, "/redirect?to=/next&code=302", "-w", "%{http_code}").stdout.endswith("302")
    assert len(server.requests) == 1


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_an_abort_stays_an_abort(serve, curl, version):
    result = curl(serve(), "/abort", version)
    assert result.exit_code != 0 and [denial.code for denial in result.denials] == ["upstream_failed"]


def test_a_401_makes_the_gateway_read_the_secret_again(serve, policy_for, workspace, tmp_path_factory):
    server, file = serve(), tmp_path_factory.mktemp("secret") / "token"
    file.write_text("fake-first-token")
    with fumehood.Sandbox(
        policy_for(server, settings={"secret": {"file": str(file)}}), workspace=workspace
    ) as box:
        file.write_text("fake-second-token")
        box.run(["curl", "-sS", server.url + "/status?code=401", server.url])
    assert server.requests[1].headers["authorization"] == "Bearer fake-second-token"
