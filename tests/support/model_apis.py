"""Enough of Anthropic's, OpenAI's and Google's APIs for their coding agents, with a scripted model."""

import json
from typing import NamedTuple

from routes import as_json

HOSTS = (
    *("api.anthropic.com", "api.openai.com", "chatgpt.com"),
    *("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", "oauth2.googleapis.com"),
    *("raw.githubusercontent.com", "proxy.example.com"),
)
SEALED = "c2VhbGVk"  # a model's reasoning, which the client sends back
ACCOUNT = {
    "id": "account-1",
    "plan_type": "pro",
    "workspace_backend_origin": "https://chatgpt.com",
    "account_routing_override": "NO_CONSTRAINT",
}
START_UP = {
    "/api/hello": {"message": "hello"},
    "/tokeninfo": {"expires_in": 3000, "scope": "https://www.googleapis.com/auth/cloud-platform"},
    "/v1internal:loadCodeAssist": {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "p"},
    "/backend-api/codex/models": {"models": []},
    "/backend-api/wham/accounts/check": {"accounts": [ACCOUNT], "account_ordering": [ACCOUNT["id"]]},
}
# What Gemini CLI's side questions, such as which model suits a prompt, accept as an answer.
ASIDE = json.dumps(
    {"complexity_reasoning": "", "complexity_score": 1, "reasoning": "", "model_choice": "flash"}
)


class Call(NamedTuple):
    """The model's use of a tool. Text as `input` is for a tool that takes no JSON."""

    tool: str
    input: dict | str


class ModelApis:
    """A route. Each turn of the conversation gets the next of `script`: a Call, or text to say."""

    def __init__(self):
        self.script, self.turns = [], []

    def __call__(self, request):
        if request.path.endswith("/messages"):
            speak = anthropic
        elif request.path.endswith("/responses"):
            speak = openai
        elif request.path.lower().endswith("generatecontent"):
            speak = google
        else:
            return as_json(START_UP.get(request.path, {}))
        body = json.loads(request.body)
        step = ASIDE
        if self.script and offers_tools(body):
            self.turns.append(request)
            step = self.script.pop(0)
        return speak(request, step, f"{len(request.server.requests):04}")


def offers_tools(body):
    """An agent's side questions, such as for a title, offer none, or else ask for JSON."""
    tools = body.get("request", body).get("tools") or []
    if "additional_tools" in str(body.get("input")):  # where Codex lists them
        return "format" not in body.get("text", {})
    return any(tool.get("functionDeclarations", True) for tool in tools)


def stream(events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    text = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(named, events, strict=True))
    return 200, [("Content-Type", "text/event-stream")], text.encode()


def anthropic(request, step, number):
    usage = {"input_tokens": 10, "output_tokens": 10}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": [], "usage": usage}
    message["model"] = json.loads(request.body)["model"]
    if isinstance(step, Call):
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": step.tool, "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(step.input)}, "tool_use"
    else:
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}, "end_turn"
    return stream(
        [
            {"type": "message_start", "message": message},
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "thinking", "thinking": ""},
            },
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "signature_delta", "signature": SEALED},
            },
            {"type": "content_block_stop", "index": 0},
            {"type": "content_block_start", "index": 1, "content_block": block},
            {"type": "content_block_delta", "index": 1, "delta": delta},
            {"type": "content_block_stop", "index": 1},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def openai(request, step, number):
    response = {"id": f"resp_{number}", "created_at": 0, "model": json.loads(request.body)["model"]}
    usage = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
    thought = {"id": f"rs_{number}", "type": "reasoning", "summary": [], "encrypted_content": SEALED}
    item, deltas = {"id": f"item_{number}", "status": "completed"}, []
    if not isinstance(step, Call):
        item |= {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
        deltas = [{"type": "response.output_text.delta", "item_id": item["id"], "delta": step}]
    elif isinstance(step.input, str):
        item |= {
            "type": "custom_tool_call",
            "call_id": f"call_{number}",
            "name": step.tool,
            "input": step.input,
        }
    else:
        item |= {"type": "function_call", "call_id": f"call_{number}", "name": step.tool}
        item["arguments"] = json.dumps(step.input)
    return stream(
        [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.added", "output_index": 0, "item": thought},
            {"type": "response.output_item.done", "output_index": 0, "item": thought},
            {"type": "response.output_item.added", "output_index": 1, "item": item | {"content": []}},
            *deltas,
            {"type": "response.output_item.done", "output_index": 1, "item": item},
            {"type": "response.completed", "response": response | {"usage": usage}},
        ]
    )


def google(request, step, number):
    is_call = isinstance(step, Call)
    part = {"functionCall": {"name": step.tool, "args": step.input}} if is_call else {"text": step}
    part["thoughtSignature"] = SEALED
    answer = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 10, "totalTokenCount": 20},
    }
    if request.path.startswith("/v1internal"):
        answer = {"response": answer, "traceId": number}
    return stream([answer]) if ":stream" in request.path else as_json(answer)
