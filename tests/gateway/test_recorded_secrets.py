"""Secrets stay out of all that a run leaves behind."""

import pytest

import fumehood
from fumehood.evidence import redaction

TOKEN = "gh" + "p_" + "x" * 36
KEY = "-----BEGIN " + "RSA PRIVATE" + " KEY-----\nfake\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize("source", ["env", "file"])
def test_no_secret_reaches_the_state_folder(
    serve, policy_for, secret, fumehood_home, workspace, tmp_path_factory, source
):
    (file := tmp_path_factory.mktemp("secret") / "token").write_text(secret)
    where = {"env": "TEST_SECRET"} if source == "env" else {"file": str(file)}
    server = serve()
    policy = policy_for(server, settings={"secret": where}, rules=[])
    with fumehood.Sandbox(policy, workspace=workspace, labels={"a": secret, "b": TOKEN}) as box:
        box.run(["true", secret, TOKEN, "postgres://app:fake-password@db/app", "ordinary"])
        (denial,) = box.run(["curl", f"{server.url}/{secret}/{TOKEN}"]).denials
    assert denial.resource == "api/[redacted]/[redacted]" and secret not in repr(denial)
    kept = b"".join(path.read_bytes() for path in fumehood_home.rglob("*") if path.is_file())
    assert b'"[redacted]","[redacted]","postgres://app:[redacted]@db/app","ordinary"' in kept
    assert not [each for each in (secret, TOKEN, "fake-password") if each.encode() in kept]


def test_a_waiting_request_shows_a_token_that_is_leaving_but_no_secret_of_a_service(
    serve, sandbox, secret, eventually
):
    server = serve()
    box = sandbox(server, rules=[{"effect": "ask", "action": "http:POST"}])
    command = box.start(["curl", "-d", f"ours={secret}&theirs={TOKEN}", f"{server.url}/{secret}"])
    (request,) = eventually(fumehood.Store().approvals)
    assert f"ours=[redacted]&theirs={TOKEN}" in repr(request) and secret not in repr(request)
    fumehood.Store().approve(request.id)
    assert command.wait().exit_code == 0 and server.targets == [f"/{secret}"]


def test_a_result_confirms_no_guess_at_a_short_password():
    redactor = redaction.Redactor(redaction.fingerprints([b"letmein"]))
    assert (redactor.scrub("a letmein"), redactor.scrub_secrets("a letmein")) == ("a [redacted]", "a letmein")


def test_a_guards_log_has_no_token(fumehood_home, serve, policy_for, secret):
    with fumehood.Guard(policy_for(serve()), labels={"a": TOKEN, "b": secret}) as guard:
        guard.taint("https://me:fake-password@a.test/")
    (log,) = fumehood_home.glob("logs/*")
    assert "https://me:[redacted]@a.test/" in log.read_text() and TOKEN not in log.read_text()
    assert secret not in log.read_text()


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("curl https://me:{}@a.test/b@c", "p@ss"),
        ("redis://:{}@a.test", "pw"),
        ("postgres://me:{}@a.test/b", "a/b+c"),
        ("postgres://a.test/b?user=me&password={}&c=d", "pw"),
        ("--key={} rest", "sk" + "-ant-api03-" + "x" * 90),
        ("echo '{}' > key", KEY),
        ("Bearer {}", "eyJhbGciOiJub25lIn0.eyJzdWIiOiJmYWtlIn0.c2ln"),
    ],
    ids=range(7),
)
def test_the_whole_secret_is_redacted_and_nothing_else(template, secret):
    assert redaction.Redactor().scrub(template.format(secret)) == template.format("[redacted]")


@pytest.mark.parametrize(
    "text",
    [
        "http://a.test:8080/@scope/b",
        "ssh://git@a.test:22/b",
        "http://[::1]:80/a@b",
        "https://me:$TOKEN@a.test",
    ],
)
def test_a_url_without_a_password_stays(text):
    assert redaction.Redactor().scrub(text) == text
