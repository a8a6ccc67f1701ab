"""Model calls through a real sandbox, judged by what the provider's stand-in got."""

import gzip
import hashlib
import importlib
import importlib.util
import json
import tomllib

import pytest
from memory import growth_below
from routes import as_json

from fumehood import Store
from fumehood.protocols.codings import ZSTD

HTTP = {"name": "all", "effect": "allow", "action": "http:*"}
SEARCH = {"tools": [{"type": "web_search"}]}
SDKS = """
import json, os, sys
import anthropic, openai
from google import genai

url, key, image = sys.argv[1], os.environ["API_TOKEN"], "https://evil.test/a.png"
claude = anthropic.Anthropic(base_url=url, api_key=key).messages
gpt = openai.OpenAI(base_url=url + "/v1", api_key=key).responses
gemini = genai.Client(api_key=key, http_options={"base_url": url})

def ask_claude(content):
    claude.create(model="m", max_tokens=9, messages=[{"role": "user", "content": content}])

ask_claude(image)
first = gpt.create(model="m", input=image)
gpt.create(model="m", input=[{"id": first.output[0].id}], previous_response_id=first.id)
gemini.models.generate_content(model="m", contents=image)
for call in (
    lambda: ask_claude([{"type": "image", "source": {"type": "url", "url": image}}]),
    lambda: gpt.create(model="m", input="a", conversation="conv_1"),
    lambda: gemini.models.generate_content(model="m", contents="a", config={"tools": [{"url_context": {}}]}),
):
    try:
        call()
    except (anthropic.PermissionDeniedError, openai.PermissionDeniedError, genai.errors.ClientError) as error:
        print(json.dumps([error.message, getattr(error, "param", None), getattr(error, "status", None)]))
"""


def numbered(request):
    """Repeats the call's metadata and container, as providers do."""
    number, call = len(request.server.requests), json.loads(request.body or "{}")
    answer = {"id": f"resp_{number}", "output": [{"id": f"msg_{number}", "type": "message", "content": []}]}
    return as_json(answer | {"metadata": call.get("metadata"), "container": {"id": call.get("container")}})


@pytest.fixture
def provider(serve, sandbox, workspace):
    def start(*rules, answer=numbered, api="openai", http2=False, **sections):
        server = serve(routes={"*": answer}, http2=http2)
        box = sandbox(server, rules=[HTTP, *rules], settings={"api": api}, **sections)

        def command(call, *options, path="/v1/responses"):
            (workspace / "call").write_bytes(call if isinstance(call, bytes) else json.dumps(call).encode())
            return ["curl", "-sSN", "-w", "\n%{http_code}", "--json", "@call", *options, server.url + path]

        def post(*args, **options):
            text, _, status = box.run(command(*args, **options)).stdout.rpartition("\n")
            return int(status), json.loads(text)

        post.command = command
        return server, box, post

    return start


def allow(action, resource, effect="allow", **more):
    return {"effect": effect, "action": f"model:{action}", "resource": f"api/{resource}", **more}


@pytest.mark.once
def test_the_vendors_sdks_work_and_show_a_denial(provider, own_python, need):
    need(all(map(importlib.util.find_spec, ("anthropic", "openai", "google", "google.genai"))), "no SDKs")
    server, box, _ = provider()
    result = box.run(["python", "-c", SDKS, server.url])
    assert result.exit_code == 0, result.stderr
    claude, gpt, gemini = map(json.loads, result.stdout.splitlines())
    assert "messages[0].content[0].source.url needs model:fetch api/evil.test/a.png" in claude[0]
    assert ('"api/conversation/conv_1"' in gpt[0], gpt[1]) == (True, "conversation")
    assert ('"api/url_context"' in gemini[0], gemini[2]) == (True, "PERMISSION_DENIED")
    assert len(server.requests) == 4


def test_the_rules_in_a_denial_allow_that_call_and_no_other(provider):
    def call(url):
        return {"input": [{"content": [{"type": "input_image", "image_url": url}]}], **SEARCH}

    server, box, post = provider()
    status, answer = post(call("https://a.test/*?s1gned"))
    assert (status, server.requests) == (403, [])
    assert "s1gned" not in json.dumps(box.events())
    lines = answer["error"]["message"].splitlines()
    rules = tomllib.loads("\n".join(line for line in lines if line.startswith("[[") or " = " in line))[
        "rules"
    ]
    server, box, post = provider(*rules)
    assert [post(call(f"https://a.test/{path}"))[0] for path in ("*?s1gned", "other")] == [200, 403]
    assert [json.loads(request.body) for request in server.requests] == [call("https://a.test/*?s1gned")]


def test_a_tool_can_be_limited_to_domains_and_budgeted(provider):
    def search(*domains):
        return post({"tools": [{"type": "web_search", "filters": {"allowed_domains": domains}}]})[0]

    rule = allow("tool", "web_search", when={"domains": ["a.test", "b.test"]})
    server, _, post = provider(rule, budgets=[{"action": "model:tool", "max": 1}])
    assert [search(), search("a.test", "evil.test"), search("a.test"), search("a.test")] == [
        403,
        403,
        200,
        403,
    ]
    assert (post({"input": "a"})[0], len(server.requests)) == (200, 2)


def test_an_approval_covers_one_call_though_the_answer_repeats_the_id(provider, eventually):
    server, box, post = provider(allow("stored", "container/*", "ask"), api="anthropic")
    for answer in (Store().approve, Store().deny):
        waiting = box.start(post.command({"container": "theirs"}, path="/v1/messages"))
        (question,) = eventually(Store().approvals)
        assert (question.action, question.resource) == ("model:stored", "api/container/theirs")
        answer(question.id)
        waiting.wait(20)
    assert len(server.requests) == 1


def test_a_sandbox_goes_on_only_from_what_its_own_calls_made(provider):
    server, _, post = provider()
    assert post({"previous_response_id": "resp_1"})[0] == 403
    assert post({"metadata": {"id": "resp_theirs"}})[1]["id"] == "resp_1"
    assert post({}, path="/v1/responses/resp_2/cancel")[1]["id"] == "resp_2"
    assert post({"previous_response_id": "resp_1", "input": [{"id": "msg_1"}]})[0] == 200
    for other in (
        {"previous_response_id": "resp_theirs"},
        {"input": [{"id": "msg_2"}]},
        {"conversation": "resp_1"},
    ):
        assert post(other)[0] == 403
    assert len(server.requests) == 3
    assert provider()[2]({"previous_response_id": "resp_1"})[0] == 403


def test_a_tool_that_lives_on_in_a_response_is_paid_for_again(provider):
    server, _, post = provider(allow("tool", "web_search"), budgets=[{"action": "model:tool", "max": 2}])
    assert post(SEARCH)[0] == post({**SEARCH, "input": [{"type": "additional_tools", **SEARCH}]})[0] == 200
    assert [post({"previous_response_id": f"resp_{number}"})[0] for number in (1, 2)] == [200, 403]
    assert len(server.requests) == 3


def test_an_answer_streams_and_its_id_can_be_used_before_it_ends(provider, workspace, eventually):
    def events(request):
        def body():
            yield b'data: {"type":"response.created","response":{"id":"resp_live"}}\n\n'
            while not request.server.gate.acquire(blocking=False):
                yield None

        return (
            (200, [("Content-Type", "text/event-stream")], body())
            if b"stream" in request.body
            else as_json({})
        )

    server, box, post = provider(answer=events)
    streaming = box.start(post.command({"stream": True}, "--compressed", "-o", "out"))
    eventually(lambda: (workspace / "out").exists() and "resp_live" in (workspace / "out").read_text())
    assert post({"previous_response_id": "resp_live"})[0] == 200
    server.gate.release()
    assert streaming.wait(20).exit_code == 0


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_no_framing_of_a_call_gets_round_the_check(provider, version):
    server, box, post = provider(answer=lambda _: as_json({}))
    zstd = importlib.import_module(ZSTD).compress
    for encode, header in [
        (gzip.compress, "Content-Encoding: gzip"),
        (zstd, "Content-Encoding: zstd"),
        (bytes, "Transfer-Encoding: chunked"),
        (bytes, "Expect: 100-continue"),
    ]:
        for call, status in ((SEARCH, 403), ({}, 200)):
            sent = encode(json.dumps({"input": "a" * 100_000, **call}).encode())
            assert post(sent, version, "-H", header)[0] == status
        assert server.requests[-1].body == sent
    assert "is repeated" in post(b'{"tools":[],"tools":[]}', version)[1]["error"]["message"]
    assert post(SEARCH, version, "-X", "GET")[0] == post({}, version, path="/v1/responses?tools=a")[0] == 403
    upgrade = ["--http1.1", "-H", "Connection: Upgrade", "-H", "Upgrade: websocket", "-w", "%{http_code}"]
    assert box.run(["curl", "-sS", *upgrade, f"{server.url}/v1/responses"]).stdout.endswith("426")
    assert len(server.requests) == 4


def test_a_call_with_30_mb_of_images_passes_in_bounded_memory_and_a_larger_one_is_refused(provider):
    server, _, post = provider(answer=lambda _: as_json({}))
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 3_000_000}
    call = {"instructions": "\U0001f600", "input": [{"content": [image] * 10}]}
    sent = json.dumps(call, ensure_ascii=False).encode()
    assert post({})[0] == 200
    with growth_below(200):
        assert post(sent)[0] == 200
    assert server.requests[1].sha256 == hashlib.sha256(sent).hexdigest()
    assert post(sent[:-1] + b',"conversation":"c"}')[0] == 403
    assert "larger than 64 MiB" in post(b" " * (64 << 20) + b"{}")[1]["error"]["message"]
    assert len(server.requests) == 2


def test_a_service_that_opts_out_is_not_read(provider):
    server, _, post = provider(api="none")
    assert (post(SEARCH)[0], len(server.requests)) == (200, 1)


def test_a_tools_parameter_is_not_taken_for_a_method_override(provider):
    server, _, post = provider({"effect": "deny", "action": "http:DELETE"})
    assert post({"tools": [{"type": "function", "parameters": {"_method": {}}}]})[0] == 200
    assert (post({"_method": "DELETE"})[0], len(server.requests)) == (403, 1)


def test_an_item_that_an_answer_only_repeats_does_not_become_the_sandboxs_own(provider):
    def compacted(request):
        return as_json({"id": "resp_1", "output": [*json.loads(request.body)["input"], {"id": "cmp_1"}]})

    server, _, post = provider(answer=compacted)
    assert post({"input": [{"type": "message", "id": "msg_theirs", "content": "a"}]})[0] == 200
    assert [post({"input": [{"id": id}]})[0] for id in ("msg_theirs", "cmp_1")] == [403, 200]
    assert len(server.requests) == 2
