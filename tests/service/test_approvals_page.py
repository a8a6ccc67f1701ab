"""`fumehood approvals --web`, and what the page of `serve` says of other sandboxes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx2 as httpx
import pytest
from browser import Browser, Tab

import fumehood
from fumehood import Store

HOST = ("net:connect", "a.test:443")
POLICY = {"rules": [{"effect": "ask", "action": "net:connect"}], "approvals": {"timeout": 60}}
# The extra's packages cannot be imported.
MAIN = (
    "import sys; sys.modules.update(starlette=None, uvicorn=None); from fumehood.__main__ import main; main()"
)


@contextmanager
def page_server(**variables):
    """Gives the link."""
    env = {
        k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    } | variables
    argv = [sys.executable, "-P", "-c", MAIN, "approvals", "--web"]
    with subprocess.Popen(argv, env=env, stdout=-1, stderr=-1, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture
def held(eventually):
    """A guard, its call that waits, and the future of that call."""
    with ThreadPoolExecutor() as pool, fumehood.Guard(fumehood.Policy.from_dict(POLICY)) as guard:
        call = pool.submit(guard.authorize, *HOST)
        yield guard, eventually(Store().approvals)[0], call


@pytest.mark.once
def test_the_browser_is_signed_in_by_a_private_file_and_answers_for_the_run(
    held, need, service, tmp_path, eventually
):
    guard, request, call = held
    with ExitStack() as stack:
        chromium = stack.enter_context(closing(Browser(need("chromium"), tmp_path)))
        server = service(tcp=True)
        tab = Tab(chromium, f"{server.url}/#token={server.approver_token}")
        eventually(lambda: "1 call waits outside this server" in tab.text())
        assert "No call waits" not in tab.js("document.querySelector('#waiting').dataset.empty")
        assert server.approver.post(f"/v1/approvals/{request.id}", json={"approve": True}).status_code == 404

        told = tmp_path / "told"
        link = stack.enter_context(page_server(BROWSER=f"sh -c 'echo $0 > {told}' %s"))
        opened = eventually(lambda: told.exists() and told.read_text().strip())
        assert link.partition("=")[2] not in opened
        file = Path(opened.removeprefix("file://"))
        assert file.stat().st_mode & 0o077 == 0
        tab = Tab(chromium, "about:blank")
        tab.send("Page.navigate", url=opened)
        eventually(lambda: not file.exists())
        eventually(lambda: tab.text(f"[data-id={request.id}]"))
        assert tab.js("location.hash + document.cookie") == ""
        tab.click(f"[data-id={request.id}]")
        eventually(lambda: tab.js("!document.querySelector('.approve').disabled"))
        assert tab.text(".scope .text") == request.scope
        assert tab.js("document.querySelector('.once').checked")
        tab.click(".for-run")
        tab.click(".approve")
        assert call.result(20).code == guard.authorize(*HOST).code == "approved"
        eventually(lambda: "on the page" in tab.text(".detail"))
        tab = Tab(chromium, link)
        eventually(lambda: tab.text("#status") == "Live")
        tab.send("Page.reload")
        eventually(lambda: len(tab.events("Page.loadEventFired")) > 1 and tab.text("#status") == "Live")


def test_it_only_answers_and_only_for_its_own_page_with_the_token(held):
    guard, request, call = held
    with page_server() as link:
        url, _, token = link.partition("/#session=")
        path, good = f"/v1/approvals/{request.id}", {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
            for headers, status in [
                ({}, 401),
                ({"Authorization": "Bearer wrong", "Cookie": f"session={token}"}, 401),
                (good | {"Host": "rebound.test"}, 403),
                (good | {"Origin": "http://127.0.0.1:1"}, 403),
                (good | {"Sec-Fetch-Site": "same-site"}, 403),
                (good | {"Content-Type": "text/plain"}, 415),
            ]:
                assert client.post(path, json={"approve": True}, headers=headers).status_code == status
            assert client.get("/v1/approvals").status_code == 401
            assert client.post("/v1/run", json={"command": "true"}, headers=good).status_code == 404
            assert client.post(path, json={"approve": "yes"}, headers=good).status_code == 400
            assert client.post(path, json={"reason": "x" * 20000}, headers=good).status_code == 413
            assert not call.done()
            assert client.post(path, json={"approve": True}, headers=good).status_code == 200
    assert call.result(20).code == "approved"
    assert [event["via"] for event in Store().events(guard.id) if "via" in event] == ["http"]


@pytest.mark.root_only
def test_another_user_is_refused_even_with_the_token(need):
    with page_server() as link:
        url, _, token = link.partition("/#session=")
        curl = [
            need("curl"),
            "-qfs",
            "--noproxy",
            "*",
            "-H",
            f"Authorization: Bearer {token}",
            f"{url}/v1/approvals",
        ]
        assert b"approvals" in subprocess.run(curl, capture_output=True).stdout
        assert subprocess.run(curl, capture_output=True, user=65534).stdout == b""
