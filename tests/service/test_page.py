"""The page in real Chromium, against a real server, whose sandboxes call a loopback origin."""

import json
from contextlib import ExitStack, closing

import pytest
from browser import Browser, Tab
from servers import HttpServer

import fumehood
from fumehood.apps.service import page

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def chromium(need, tmp_path_factory):
    with closing(Browser(need("chromium"), tmp_path_factory.mktemp("profile"))) as browser:
        yield browser


@pytest.fixture
def visit(chromium):
    with ExitStack() as stack:
        yield lambda url, **size: stack.enter_context(closing(Tab(chromium, url, **size)))


@pytest.fixture
def hold(asking, eventually):
    """Makes a sandbox POST, and gives the waiting request."""
    server, origin = asking

    def post(path, body="{}", **narrowing):
        (server.workspace / "body").write_text(body)
        curl = ["curl", "-sS", "-H", "Content-Type: application/json", "--data-binary", "@body"]
        server.start([*curl, origin.url + path], server.sandbox(**narrowing))
        return eventually(lambda: [r for r in fumehood.Store().approvals() if r.resource == "api" + path])[0]

    return post


@pytest.fixture
def read(eventually):
    """Opens a request, and waits until it can be answered."""

    def choose(tab, request):
        entry = f"[data-id={request.id}]"
        eventually(lambda: tab.text(entry))
        tab.click(entry)
        eventually(lambda: tab.text("#reading h2") == request.id and usable(tab, ".deny"))

    return choose


def usable(tab, button):
    return tab.js(f"!document.querySelector('{button}').disabled")


def waiting():
    return [request.id for request in fumehood.Store().approvals()]


def signed_in(server):
    return f"{server.url}/#token={server.approver_token}"


def test_a_click_lets_a_held_call_through_and_another_refuses_one(asking, hold, visit, read, eventually):
    server, origin = asking
    wanted, unwanted = hold("/issues", labels={"task": "triage"}), hold("/wipe")
    tab = visit(server.url)
    for wrong, words in ((server.token, "refused"), ("not a tökén", "not a token")):
        tab.type("#token", wrong)
        tab.click("#login button")
        eventually(lambda: words in tab.text("#status"))  # noqa: B023
        assert wanted.sandbox_id not in tab.text()
    tab.type("#token", server.approver_token)
    tab.click("#login button")
    read(tab, unwanted)
    assert "task=triage" in tab.text("#sandboxes")
    assert tab.js("document.title") == "(2) Fumehood"
    tab.type(".answer input", "not today")
    tab.click(".deny")
    eventually(lambda: tab.text(".outcome") == "Denied, and not sent.")
    read(tab, wanted)
    assert origin.seen == []
    tab.click(".approve")
    eventually(lambda: tab.text(".outcome") == "Approved, and sent.")
    assert origin.seen == [("POST", "/issues")]
    assert "not today" in [event.get("reason") for event in fumehood.Store().events(unwanted.sandbox_id)]

    server.client.delete(f"/v1/sandboxes/{wanted.sandbox_id}")
    eventually(lambda: wanted.sandbox_id not in tab.text("#sandboxes"))
    server.process.kill()
    eventually(lambda: "Out of date" in tab.text("#status"))
    tab.click("#leave")
    assert "sb_" not in tab.js("document.body.textContent")
    assert tab.events("Runtime.exceptionThrown") == []


def test_a_request_is_shown_in_full_as_text_or_cannot_be_approved(asking, hold, visit, read):
    server, origin = asking
    markup = "<img src=x onerror=document.title=1><b>bold</b>"
    body = {
        "markup": markup,
        "file": "report\u202efdp.exe",
        "unseen\u200b": "a\x85\u00a0\u3164\U000e0041",
        "lines": "one\r\x1b[2K\ntwo",
        "account": 9007199254740993,
        "__proto__": {"deep": [[], None]},
        "long": "x" * 5000 + "the end",
    }
    request = hold("/pay", json.dumps(body), labels={"note": "<i>\u202e"})
    tab = visit(signed_in(server))
    read(tab, request)
    shown = tab.text("#reading")
    for expected in (
        "http:POST api/pay",
        markup,
        r"report\u{202e}fdp.exe",
        r'json."unseen\u{200b}"',
        r"a\u{85}\u{a0}\u{3164}\u{e0041}",
        "one\\u{d}\\u{1b}[2K\ntwo",
        "json.account\n9007199254740993",
        "json.__proto__.deep[1]\nnull",
        body["long"],
    ):
        assert expected in shown
    assert r"note=<i>\u{202e}" in tab.text("#sandboxes")
    assert tab.text("main").replace("…", "").isascii()
    assert tab.js("document.querySelector('img, b, i')") is None
    assert tab.js("document.documentElement.scrollWidth <= innerWidth")
    assert tab.js("try { document.body.innerHTML = 'x' } catch (error) { error.name }") == "TypeError"
    assert tab.js("[location.hash, document.cookie, localStorage.length, sessionStorage.length]") == [
        "",
        "",
        0,
        0,
    ]
    assert usable(tab, ".approve")

    for path, huge in (("/many", {"ids": list(range(6000))}), ("/long", {"text": "x" * 1_100_000})):
        read(tab, hold(path, json.dumps(huge)))
        assert "too long to show in full" in tab.text("#reading")
        tab.click(".approve")
        assert tab.text(".outcome") == ""
    assert "The rest was not seen" in tab.text("#reading .warning")
    assert (len(waiting()), origin.seen) == (3, [])


def test_an_answer_never_lands_on_a_request_that_took_the_place_of_another(
    asking, hold, visit, read, eventually
):
    server, origin = asking
    seen, other = hold("/seen"), hold("/other")
    tab = visit(signed_in(server))
    read(tab, seen)
    aim = tab.centre(".approve")
    fumehood.Store().deny(seen.id)
    tab.click(aim)  # most likely before the page knows
    eventually(lambda: "api/seen" not in tab.text("#waiting") and tab.text(".outcome"))
    assert tab.text("#reading h2") == seen.id
    assert not usable(tab, ".approve")
    tab.click(aim)

    # With the page's clock stopped, the next click comes "at once" however slow this machine is.
    tab.js("window.due = []; window.setTimeout = (call) => void due.push(call)")
    tab.click(f"[data-id={other.id}]")
    assert (tab.text("#reading h2"), tab.centre(".approve")) == (other.id, aim)
    tab.click(aim)
    assert tab.text(".outcome") == ""
    tab.js("due.splice(0).forEach((call) => call())")
    assert usable(tab, ".approve")

    visit("about:blank").send("Page.bringToFront")
    eventually(lambda: not usable(tab, ".approve"))
    tab.send("Page.bringToFront")
    eventually(lambda: tab.js("document.hasFocus()"))
    tab.click(aim)
    assert (tab.text(".outcome"), waiting(), origin.seen) == ("", [other.id], [])

    eventually(lambda: tab.js("due.splice(0).forEach((call) => call())") or usable(tab, ".approve"))
    tab.click(aim)
    assert eventually(lambda: origin.seen) == [("POST", "/other")]


PHONE = (390, 800)


def test_refunds_can_be_told_apart_and_each_ends_in_its_true_outcome(
    service, origin, visit, read, eventually
):
    budget = {"name": "refunds", "action": "http:POST", "resource": "api/refunds", "sum": "json.amount"}
    server = service(tcp=True, policy=origin.policy | {"budgets": [budget | {"max": 250}]})
    box = server.sandbox(labels={"task": "returns"})

    def post(path, body, how="--json"):
        before = waiting()
        (server.workspace / "body").write_text(body if isinstance(body, str) else json.dumps(body))
        server.start(["curl", "-sS", how, "@body", origin.url + path], box)
        return eventually(lambda: [r for r in fumehood.Store().approvals() if r.id not in before])[0]

    same = {"amount": 200, "currency": "eur", "reason": "late", "notify": True, "by": "agent"}
    first, second = (post("/refunds", same | {"order": order}) for order in (17, 18))
    upload = post("/files", "line\n" * 40_000, "--data-binary")  # read as a form, with one long name
    tab = visit(signed_in(server))
    read(tab, first)
    for words in ("json.order: 18", "json.amount: 200", "task=returns", " s left"):
        assert words in tab.text(f"[data-id={second.id}]")
    assert "unreadable" not in tab.text("#reading")

    # The first answer is lost on its way there, and the reply to the next on its way back.
    tab.js("""{
        const real = fetch, losses = [() => {}, real];
        window.fetch = async (url, options) => {
            if (options.method !== "POST" || !losses.length) return real(url, options);
            await losses.shift()(url, options);
            throw new TypeError("Failed to fetch");
        };
    } 0""")
    tab.click(".approve")
    eventually(lambda: "has not arrived" in tab.text(".outcome") and usable(tab, ".approve"))
    assert origin.seen == []
    tab.click(".approve")
    eventually(lambda: tab.text(".outcome") == "Approved, and sent.")
    read(tab, second)
    tab.click(".approve")
    eventually(lambda: tab.text(".outcome") == "Approved, but then refused.")
    assert "over a budget" in tab.text(".detail") and "json.order: 18" in tab.text("#recent .entry")
    assert origin.seen == [("POST", "/refunds")]

    phone = visit(signed_in(server), size=PHONE)
    read(phone, upload)
    assert (
        phone.js("document.querySelector('.deny').getBoundingClientRect().bottom + scrollY") < 1.5 * PHONE[1]
    )
    assert phone.js("document.querySelector('.request').scrollHeight") < 2 * PHONE[1]
    assert phone.js("document.documentElement.scrollWidth <= innerWidth")
    assert tab.events("Runtime.exceptionThrown") == phone.events("Runtime.exceptionThrown") == []


def test_after_a_restart_the_page_says_what_was_dropped(asking, service, hold, visit, read, eventually):
    server, origin = asking
    token = "gh" + "p_" + "x" * 36
    request = hold("/refunds", labels={"task": "<b>returns", "token": token})
    unanswered = hold("/never")
    fumehood.Store().approve(unanswered.id)
    eventually(lambda: origin.seen)
    tab = visit(signed_in(server))
    read(tab, request)
    assert tab.text("#restart") == ""
    server.process.kill()
    eventually(lambda: all(run["status"] != "running" for run in fumehood.Store().list()))
    policy = origin.policy | {"approvals": {"timeout": "1s"}}
    again = service("--listen", server.url.removeprefix("http://"), tcp=True, policy=policy)
    eventually(lambda: tab.text(".outcome") == "Withdrawn, and not sent.")
    again.start(["curl", "-d", "{}", f"{origin.url}/late"])
    for one in (tab, visit(signed_in(again), size=PHONE)):
        eventually(lambda: "Timed out, and not sent.\nhttp:POST api/late" in one.text("#recent"))  # noqa: B023
        for words in ("2 sandboxes were dropped", f"{request.sandbox_id} task=<b>returns", "To go on"):
            assert words in one.text("#restart")
        assert "and may have taken effect.\nhttp:POST api/never" in one.text("#recent")
        assert token not in one.text("#restart") + one.text("#recent")
    assert origin.seen == [("POST", "/never")]


@pytest.fixture
def site():
    """Another origin on loopback. `/guarded` has the page's headers, and `/plain` has none."""

    def document(headers):
        return lambda _: (200, [("content-type", "text/html"), *headers.items()], b"<p>another site")

    with closing(HttpServer(routes={"/guarded": document(page.HEADERS), "*": document({})})) as server:
        yield f"http://127.0.0.1:{server.port}"


def test_another_origin_cannot_answer_or_frame_even_knowing_the_token(asking, hold, visit, site, eventually):
    server, origin = asking
    request = hold("/issues")
    url = f"{server.url}/v1/approvals/{request.id}"
    answer = """fetch(%s, {method: "POST", mode: "%s", body: '{"approve": true}', headers: %s})
        .then((response) => response.status, (error) => error.name)"""
    headers = json.dumps(
        {"Authorization": f"Bearer {server.approver_token}", "Content-Type": "application/json"}
    )
    own = visit(signed_in(server))
    eventually(lambda: own.text("#waiting"))
    foreign = visit(site)
    assert foreign.js(answer % (json.dumps(url), "cors", headers)) == "TypeError"
    foreign.js(answer % (json.dumps(url), "no-cors", headers))
    assert (waiting(), origin.seen) == ([request.id], [])

    def frames(source):
        foreign.js(f"""new Promise((onload) => document.body.replaceChildren(
            Object.assign(document.createElement("iframe"), {{src: "{source}", onload}}))).then(() => 0)""")
        (child,) = foreign.send("Page.getFrameTree")["frameTree"]["childFrames"]
        return "unreachableUrl" not in child["frame"]

    linked = visit(site)
    linked.js(f"location.href = '{server.url}/'")
    eventually(lambda: linked.events("Page.frameNavigated")[-1]["frame"]["url"] == f"{server.url}/")
    eventually(lambda: "Approver token" in linked.text())

    assert frames(f"{site}/plain")
    assert not frames(signed_in(server))
    assert not frames(f"{site}/guarded")  # the page's own headers would do, without the server's check
    assert dict(server.anonymous.get("/").headers).items() >= {
        (k.lower(), v) for k, v in page.HEADERS.items()
    }

    assert own.js(answer % (json.dumps(url), "cors", headers)) == 200
    assert eventually(lambda: origin.seen) == [("POST", "/issues")]
