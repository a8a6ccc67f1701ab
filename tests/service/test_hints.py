"""A client is told of the refusals that it can see for itself, and nothing of the server's host."""


def test_a_result_does_not_show_which_files_and_variables_the_server_has(service, outside, monkeypatch):
    monkeypatch.setenv("SERVERS_OWN", "value")
    server = service()
    script = f"cat {outside}/canary ~/.profile; echo SERVERS_OWN is not set >&2; touch /usr/new"
    (hint,) = [text for text in server.run(script)["warnings"] if "remedy" in text]
    assert hint.startswith("/usr/new is read-only in the sandbox")
