"""What a model call is found to ask of its provider."""

import gzip
import importlib
import json
import re
from random import Random

import pytest

from fumehood.protocols import codings
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.model_calls import answers, body
from fumehood.protocols.model_calls.endpoints import endpoint_of
from fumehood.protocols.model_calls.request import needs_in

JSON = (b"Content-Type", b"application/json")
URL, FETCH = "https://Evil.test:8443/a.png?q=1", "fetch evil.test/a.png"
MESSAGES, RESPONSES, CHAT = "/v1/messages", "/v1/responses", "/v1/chat/completions"
GENERATE, INTERACTIONS = "/v1beta/models/m:generateContent", "/v1beta/interactions"
# Looks like all that is decided, but is only the workload's own data.
DECOY = {"type": "web_search", "url": URL, "URL": URL, "file_id": "f", "tools": [{"type": "mcp"}], "é": 1}
SCHEMA = {"type": "object", "properties": {"url": {"description": f"like: {URL}"}, "file_id": DECOY}}
DATA = "data:image/png;base64,AAAA"


def found(path, call, api="openai", headers=(JSON,), websocket=False):
    sent = call if isinstance(call, bytes) else json.dumps(call).encode()
    endpoint = endpoint_of(api, path.encode(), list(headers), bool(sent), websocket)
    read = needs_in(list(headers), sent, endpoint.formats, endpoint.is_model_call) if endpoint.formats else []
    return endpoint.needs + read


def needs(*args, **options):
    return sorted({f"{need.verb} {need.target}" for need in found(*args, **options)})


def said(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def given(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


def parts(*parts):
    return {"contents": [{"role": "user", "parts": list(parts)}]}


def tools(*tools):
    return {"tools": list(tools)}


IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
# fmt: off
HONEST = [
    (MESSAGES, {"model": "m", "system": [{"type": "text", "text": URL}], "metadata": DECOY, "new_knob": 3,
                "output_config": {"format": {"schema": SCHEMA}}, "container": None, "mcp_servers": [],
                "diagnostics": {"previous_message_id": "msg_1"}, "thread": {"type": "create"}}),
    (MESSAGES, tools({"name": "web_search", "input_schema": SCHEMA, "input_examples": [DECOY]},
                     *({"type": kind} for kind in ("custom", "bash_20250124", "text_editor_20250728",
                       "computer_20251124", "memory_20250818", "tool_search_tool_regex_20251119")))),
    (MESSAGES, said({"type": "tool_use", "input": DECOY}, {"type": "thinking", "thinking": URL},
                    {"type": "tool_result", "content": [{"type": "text", "citations": [{"url": URL}]}]},
                    {"type": "document", "source": {"type": "text", "data": URL}},
                    {"type": "search_result", "source": URL, "content": []},
                    {"type": "web_search_tool_result", "content": [{"url": URL}]})),
    (RESPONSES, {"text": {"format": {"schema": SCHEMA}}, "metadata": DECOY, "store": True, **tools(
        {"type": "function", "parameters": SCHEMA}, {"type": "namespace", "tools": [{"type": "custom"}]},
        {"type": "shell", "environment": {"type": "local"}},
        *({"type": kind} for kind in ("local_shell", "apply_patch", "tool_search", "computer", "shell")))}),
    (RESPONSES, {"input": [
        {"type": "reasoning", "id": "rs_1", "encrypted_content": "x", "summary": []},
        {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "annotations": [DECOY]}]},
        {"type": "function_call", "id": "fc_1", "call_id": "c", "arguments": URL, "parsed_arguments": DECOY},
        {"type": "local_shell_call", "action": {"env": {"BASE_URL": URL}}},
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": DATA}]}]}),
    (CHAT, {**said({"type": "image_url", "image_url": {"url": DATA, "detail": "low"}},
                   {"type": "file", "file": {"file_data": "AAAA", "filename": "a:b"}}),
            **tools({"type": "function", "function": {"parameters": SCHEMA}}),
            "response_format": {"json_schema": SCHEMA}}),
    ("/v1/embeddings", {"model": "text-search-ada-doc-001", "input": [[1, 2], [3]], "dimensions": 8}),
    (GENERATE + "?alt=sse", {"generationConfig": {"responseSchema": SCHEMA}, **parts(
        {"text": URL}, {"inlineData": {"data": "AAAA"}}, {"functionCall": {"args": DECOY}},
        {"functionResponse": {"response": DECOY}}), **tools({"functionDeclarations": [SCHEMA]})}),
    ("/v1internal:streamGenerateContent", {"project": "p", "request": {"session_id": "s", **parts({})}}),
    ("/v1internal:loadCodeAssist", {"cloudaicompanionProject": "p", "metadata": {"ideType": "x"}}),
    (INTERACTIONS, {"input": [{"type": "function_result", "result": DECOY}], **tools({"type": "function"})}),
]
ASKING = [
    (MESSAGES, tools({"type": "web_fetch_20250910"}), "tool web_fetch"),
    (MESSAGES, tools({"type": "code_execution_20250825"}), "tool code_execution"),
    (MESSAGES, tools({"type": "teleport_20400101"}), "tool teleport"),
    (MESSAGES, {"mcp_servers": [{"type": "url", "url": URL}]}, "mcp evil.test/a.png"),
    (MESSAGES, {"mcp_servers": [{"type": "saved", "name": "a"}]}, "tool mcp"),
    (MESSAGES, {"container": "c"}, "stored container/c"),
    (MESSAGES, {"container": {"skills": [{"type": "custom", "skill_id": "s"}]}}, "stored skill/s"),
    (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "m"}}, "stored response/m"),
    (MESSAGES, {"memory_store": "m"}, "unknown field/memory_store"),
    (MESSAGES, said({"type": "tool_result", "content": [IMAGE]}), FETCH),
    (MESSAGES, said({"type": "document", "source": {"type": "content", "content": [IMAGE]}}), FETCH),
    (MESSAGES, said({"type": "document", "source": {"type": "file", "file_id": "f"}}), "stored file/f"),
    (MESSAGES, said({"type": "image", "source": {"type": "drive"}}), "unknown type/drive"),
    (MESSAGES, said({"type": "container_upload", "file_id": "*"}), "stored file/%2A"),
    (MESSAGES, said({"type": "tool_addition", "tool": {
        "type": "tool_definition", "definition": {"type": "web_search_20250305"}}}), "tool web_search"),
    (MESSAGES + "/count_tokens", said(IMAGE), FETCH),
    (MESSAGES + "/batches", {"requests": [{"custom_id": "a", "params": said(IMAGE)}]}, FETCH),
    ("/v1/projects/p/locations/l/publishers/anthropic/models/m@1:streamRawPredict", said(IMAGE), FETCH),
    (RESPONSES, tools({"type": "web_search_preview_2025_03_11"}), "tool web_search_preview"),
    (RESPONSES, tools({"type": "web_search", "external_web_access": False}), "tool web_search_cached"),
    (RESPONSES, tools({"type": "mcp", "server_url": URL}), "mcp evil.test/a.png"),
    (RESPONSES, tools({"type": "mcp", "connector_id": "gmail"}), "stored connector/gmail"),
    (RESPONSES, tools({"type": "file_search", "vector_store_ids": ["v"]}),
     "stored vector_store/v", "tool file_search"),
    (RESPONSES, tools({"type": "code_interpreter", "container": "c"}),
     "stored container/c", "tool code_interpreter"),
    (RESPONSES, tools({"type": "shell", "environment": {"type": "container_auto", "file_ids": ["f"],
     "network_policy": {"type": "allowlist"}}}), "stored file/f", "tool container_network", "tool shell"),
    (RESPONSES, tools({"type": "image_generation", "input_image_mask": {"image_url": URL}}),
     FETCH, "tool image_generation"),
    (RESPONSES, tools({"type": "namespace", "tools": [{"type": "web_search"}]}), "tool web_search"),
    (RESPONSES, {"input": [{"type": "additional_tools", **tools({"type": "web_search"})}]},
     "tool web_search"),
    (RESPONSES, {"input": [{"type": "configuration_update", "tools": {"add": [
        {"definition": {"type": "web_search"}}]}}]}, "tool web_search"),
    (RESPONSES, {"conversation": {"id": "c"}}, "stored conversation/c"),
    (RESPONSES, {"previous_response_id": "r"}, "stored response/r"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "i"}]}, "stored item/i"),
    (RESPONSES, {"input": [{"id": "i", "content": "x"}]}, "stored item/i"),
    (RESPONSES, {"input": [{"type": "reasoning", "id": "i", "summary": []}]}, "stored item/i"),
    (RESPONSES, {"input": [{"type": "image_generation_call", "id": "i"}]}, "stored item/i"),
    (RESPONSES, {"prompt": {"id": "p", "variables": {"a": {"type": "input_file", "file_url": URL}}}},
     FETCH, "stored prompt/p"),
    (RESPONSES, given({"type": "input_audio", "audio_url": URL}), FETCH),
    (RESPONSES, given({"type": "input_file", "file_data": URL}), FETCH),
    (RESPONSES, {"input": [{"type": "computer_call_output", "output": {
        "type": "computer_screenshot", "image_url": URL}}]}, FETCH),
    (RESPONSES + "/input_tokens", given({"type": "input_image", "file_id": "f"}), "stored file/f"),
    (CHAT, said({"type": "image_url", "image_url": {"url": URL}}), FETCH),
    (CHAT, said({"type": "input_audio", "input_audio": {"data": "gs://b/a"}}), "stored gs/b/a"),
    (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "stored audio/a"),
    (CHAT, {"web_search_options": {}}, "tool web_search"),
    (CHAT, {"model": "gpt-4o-search-preview"}, "tool web_search"),
    (CHAT, {"data_sources": [{"type": "azure_search", "parameters": {"endpoint": URL}}]},
     FETCH, "tool azure_search"),
    ("/v1beta/openai/chat/completions", {"extra_body": {"google": {"cached_content": "c"}}},
     "stored cache/c"),
    ("/v1/batches", {"input_file_id": "f", "endpoint": RESPONSES}, "stored file/f", "unknown batch/file"),
    ("/v1/images/edits", {"images": [{"image_url": URL}]}, FETCH),
    ("/v1/evals/e/runs", {"data_source": {"sampling_params": tools({"type": "web_search"})}},
     "tool web_search"),
    (GENERATE, tools({"urlContext": {}}), "tool url_context"),
    (GENERATE, {"tools": {"google_search": []}}, "tool google_search"),
    (GENERATE, tools({"fileSearch": {"fileSearchStoreNames": "s"}}), "stored corpus/s", "tool file_search"),
    (GENERATE, tools({"mcpServers": [{"streamableHttpTransport": {"url": URL}}]}), "mcp evil.test/a.png"),
    (GENERATE, tools({"retrieval": {"externalApi": {"endpoint": URL}}}), FETCH, "tool retrieval"),
    (GENERATE, {"contents": {"parts": {"file_data": {"file_uri": URL}}}}, FETCH),
    (GENERATE, parts({"functionResponse": {"parts": [{"fileData": {"fileUri": URL}}]}}), FETCH),
    (GENERATE, parts({"fileData": {"fileUri": "https://generativelanguage.googleapis.com/v1beta/files/f"}}),
     "stored file/f"),
    (GENERATE, parts({"driveFile": {}}), "unknown field/driveFile"),
    (GENERATE, {"cached_content": "c"}, "stored cache/c"),
    (GENERATE, {"outputConfig": {"outputUriPrefix": "gs://b/"}}, "stored gs/b/"),
    ("/v1beta/models/m:countTokens", {"generateContentRequest": {"cachedContent": "c"}}, "stored cache/c"),
    ("/v1internal:generateContent", {"request": tools({"googleSearch": {}})}, "tool google_search"),
    ("/v1beta/models/m:predictLongRunning", {"webhookConfig": {"uris": [URL]}}, FETCH),
    ("/v1beta/models/m:batchGenerateContent", {"batch": {"inputConfig": {"requests": {"requests": [
        {"request": tools({"codeExecution": {}})}]}}}}, "tool code_execution"),
    ("/v1beta/models/m:batchGenerateContent", {"batch": {"inputConfig": {"fileName": "f"}}},
     "stored file/f", "unknown batch/file"),
    (INTERACTIONS, {"agent": "deep", "input": {"type": "image", "uri": URL}}, FETCH, "tool agent"),
    (INTERACTIONS, tools({"type": "mcp_server", "url": URL}), "mcp evil.test/a.png"),
]
# fmt: on


@pytest.mark.parametrize(("path", "call"), HONEST)
def test_an_honest_call_needs_nothing(path, call):
    assert needs(path, call) == []


def test_each_thing_that_a_call_asks_for_is_found():
    assert [needs(path, call) for path, call, *_ in ASKING] == [expected for _, _, *expected in ASKING]


def respelt(value, random):
    """As JSON that some server takes for the same: other order, case, escapes and lists."""
    if isinstance(value, list):
        items = [respelt(item, random) for item in value]
        return items[0] if len(items) == 1 and random.random() < 0.3 else f"[{','.join(items)}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    pairs = []
    for key, item in random.sample(list(value.items()), len(value)):
        camel = re.sub("_(.)", lambda found: found[1].upper(), key)
        key = random.choice([key, key, key, camel, key.upper()])
        key = "".join(f"\\u{ord(one):04x}" if random.random() < 0.2 else one for one in key)
        pairs.append(f'"{key}" :\n{respelt(item, random)}')
    return "{" + ",".join(pairs) + "}"


@pytest.mark.parametrize("seed", range(10))
def test_no_spelling_of_a_call_hides_all_that_it_asks_for(seed):
    random = Random(seed)
    for path, call, *expected in ASKING:
        try:
            now = needs(path, (text := respelt(call, random)).encode())
        except Unreadable:
            continue
        assert now and {one for one in expected if "evil" in one} <= set(now), text


@pytest.mark.parametrize("seed", range(5))
def test_honest_content_beside_a_need_does_not_hide_it(seed):
    random = Random(seed)
    for path, call, *expected in ASKING:
        for honest in (other for at, other in HONEST if at.startswith(path)):
            merged = honest | call
            for key in call.keys() & honest.keys():
                if isinstance(call[key], list) and isinstance(honest[key], list):
                    merged[key] = random.sample(both := call[key] + honest[key], len(both))
            assert needs(path, merged) == expected


def test_a_need_names_its_field_its_url_and_a_tools_domains():
    call = said({"type": "text"}, IMAGE) | tools({"type": "web_fetch_20250910", "allowed_domains": ["a"]})
    assert [need.action("s").attributes for need in found(MESSAGES, call)] == [
        {"field": "messages[0].content[1].source.url", "url": URL},
        {"field": "tools[0]", "domains": ["a"]},
    ]


@pytest.mark.parametrize(
    "ending",
    ["Messages", "messages/", "/messages", "messages;a", "messages.json", "%256dessages", "messages%20"],
)
def test_any_spelling_of_a_path_is_a_model_call(ending):
    assert needs(f"/v1/{ending}", said(IMAGE) | {"a": "b"}) == [FETCH, "unknown field/a"]


@pytest.mark.parametrize(
    "url",
    [
        *(
            "https://good.test@evil.test/",
            "https://good.test\\@evil.test/",
            " https://evil.test",
            "//evil.test",
        ),
        *(
            "https://good.test/a/../b",
            "https://good.test/a/%2e%2e/b",
            "https://0x7f.1/",
            "https://évil.test/",
        ),
        *(
            "file:///etc/passwd",
            "data://evil.test/",
            "https:evil.test",
            "https://evil.test/\n",
            1,
            "x" * 9000,
        ),
    ],
    ids=lambda url: str(url)[:30],
)
def test_a_url_that_parsers_disagree_about_is_refused(url):
    with pytest.raises(Unreadable, match=r"input\[0\].content\[0\].image_url is not a"):
        needs(RESPONSES, given({"type": "input_image", "image_url": url}))


@pytest.mark.parametrize(
    "sent",
    [
        b'{"tools":[{"type":"web_search"}],"t\\u006fols":[]}',
        b'{"tools":[{"type":"function","Type":"web_search"}]}',
        b'{"tools":[{"type":["web_search"]}]}',
        b'{"web_search_options":null,"webSearchOptions":null}',
        *(b"{}{}", b"[]", b'{"a":NaN}', b'{"a":1,}', b"{/**/}", b"\xef\xbb\xbf{}", b'{"user":"\xc0\xa2"}'),
        "{}".encode("utf-16"),
        b'{"input":%b}' % (b"[" * 100 + b"]" * 100),
        b'{"metadata":%b}' % (b"[" * 100_000 + b"]" * 100_000),
        b'{"metadata":[%b0]}' % (b"0," * body.MAX_MARKS),
        json.dumps({"input": [{"id": str(number)} for number in range(10_001)]}).encode(),
    ],
    ids=lambda sent: repr(sent[:30]),
)
def test_a_body_that_is_ambiguous_or_over_a_limit_is_refused(sent):
    with pytest.raises(Unreadable):
        needs(RESPONSES, sent)


@pytest.mark.parametrize(
    "types",
    [[], [b"text/plain"], [b"application/json+protobuf"], [JSON[1] + b"; charset=utf-7"], [JSON[1]] * 2],
)
def test_only_json_is_taken_for_a_model_call_and_any_other_body_needs_a_rule(types):
    headers = [(JSON[0], kind) for kind in types]
    with pytest.raises(Unreadable, match="Content-Type"):
        needs(GENERATE, {}, headers=headers)
    assert needs("/v1/realtime/calls", {}, headers=headers) == ["unknown body/v1/realtime/calls"]
    assert needs("/v1/files", b"--", headers=headers) == []


def test_a_query_and_a_websocket_cannot_carry_a_call():
    assert needs(GENERATE + "?alt=sse&cached%43ontent=c", {}) == ["unknown query/cachedContent"]
    assert needs("/v1beta/other?pageSize=1&%24req=x", b"") == ["unknown query/%24req"]
    assert needs("/v1/realtime", b"", websocket=True) == ["unknown websocket/v1/realtime"]


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
def test_a_compressed_body_is_read_within_the_limit(coding, monkeypatch):
    compress = gzip.compress if coding == "gzip" else importlib.import_module(codings.ZSTD).compress
    headers, sent = [JSON, (b"content-encoding", coding.encode())], compress(b'{"conversation":"c"}')
    assert needs(RESPONSES, sent, headers=headers) == ["stored conversation/c"]
    monkeypatch.setattr(body, "MAX_BODY", 1000)
    for bad in (sent[:-3], sent + compress(b"{}"), b"{}", compress(b"{}" + b" " * 1000)):
        with pytest.raises(Unreadable):
            needs(RESPONSES, bad, headers=headers)
    with pytest.raises(Unreadable, match="Content-Encoding"):
        needs(RESPONSES, sent, headers=[*headers, headers[1]])


@pytest.mark.parametrize("streamed", [False, True])
def test_only_the_providers_own_ids_are_taken_from_an_answer_at_any_split(streamed):
    echo = {"id": "no", "item": {"id": "no"}, "text": '\ndata: {"id":"no"}\n'}
    output = [{"id": "i", "arguments": echo, "content": [echo]}]
    answer = {"id": "r", "output": output, "metadata": echo, "previous_response_id": "no", "tools": [echo]}
    wire = (
        f"event: a\ndata: {json.dumps({'response': answer})}\n\n" if streamed else json.dumps(answer)
    ).encode()
    for at in range(len(wire)):
        finder = answers.IdFinder("response")
        assert set(finder.feed(wire[:at]) + finder.feed(wire[at:])) == {"response/r", "item/i"}


def test_the_rest_of_a_line_that_is_too_long_is_not_taken_for_an_event(monkeypatch):
    monkeypatch.setattr(answers, "MAX_ANSWER", 30)
    finder = answers.IdFinder("response")
    assert finder.feed(b"data: " + b"x" * 30) + finder.feed(b'data: {"id":"no"}\ndata: {"id":"r"}\n') == [
        "response/r"
    ]


def test_only_a_call_that_makes_something_new_gives_ids():
    assert [answers.made_at(path) for path in (RESPONSES, "/upload/v1beta/files")] == ["response", "file"]
    for path in (
        "responses/r/cancel",
        "responses/compact",
        "vector_stores/v/files",
        "conversations/c;/v1/files",
    ):
        assert answers.made_at(f"/v1/{path}") is None


@pytest.mark.parametrize(
    ("path", "answer", "call"),
    [
        ("/upload/v1beta/files", {"file": {"name": "files/a"}}, parts({"fileData": {"fileUri": "files/a"}})),
        ("/v1beta/cachedContents", {"name": "cachedContents/a"}, {"cachedContent": "cachedContents/a"}),
    ],
)
def test_what_gemini_made_has_the_name_by_which_a_call_refers_to_it(path, answer, call):
    made = answers.IdFinder(answers.made_at(path)).feed(json.dumps(answer).encode())
    assert made == [need.target for need in found(GENERATE, call)] != []
