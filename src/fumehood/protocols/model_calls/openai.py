"""OpenAI's Responses, Chat Completions and Embeddings APIs, and what Azure and Google add to them."""

import re
from typing import Any

from fumehood.protocols.model_calls.references import stored, unread_batch, url_or_text
from fumehood.protocols.model_calls.shapes import (
    Call,
    Fields,
    Table,
    Typed,
    add_tool,
    both,
    data,
    searched,
    server_at,
    tool,
    tool_by_type,
    unknown_field,
)
from fumehood.protocols.model_calls.walk import Shape, Walk

SEARCHING_MODEL = re.compile(r"-search(?!-(ada|babbage|curie|davinci))|deep-research|:online", re.I)
stored_item = stored("item")


def model(walk: Walk, value: Any) -> None:
    if not isinstance(value, str):
        searched(walk, value)
    elif SEARCHING_MODEL.search(value):
        add_tool(walk, "web_search")


def web_search(walk: Walk, value: dict[str, Any]) -> None:
    filters = value.get("filters")
    kind = "web_search_cached" if value.get("external_web_access") is False else "web_search"
    add_tool(walk, kind, filters.get("allowed_domains") if isinstance(filters, dict) else None)
    searched(walk, value)


def network_access(walk: Walk, value: dict[str, Any]) -> None:
    add_tool(walk, "container_network", value.get("allowed_domains"))
    searched(walk, value)


def container(walk: Walk, value: Any) -> None:
    (NEW_CONTAINER if isinstance(value, dict) else stored("container"))(walk, value)


def video_read(walk: Walk, value: dict[str, Any]) -> None:
    (searched if value.get("execution") == "client" else tool_by_type)(walk, value)


def prompt(walk: Walk, value: Any) -> None:
    """Text or tokens, for a completion. An object names a stored prompt."""
    if isinstance(value, list):
        walk.each(prompt, value)
    else:
        STORED_PROMPT(walk, value)


def item(walk: Walk, value: Any) -> None:
    if isinstance(value, list):
        return walk.each(item, value)
    if isinstance(value, dict) and isinstance(value.get("id"), str):
        walk.carry("item", value["id"])
    ITEM(walk, value)


def item_with(*contents: str) -> Shape:
    """An item that has an ID and none of this content is looked up at the provider."""

    def shape(walk: Walk, value: dict[str, Any]) -> None:
        (WHOLE_ITEM if any(map(value.get, contents)) else LOOKED_UP)(walk, value)

    return shape


NETWORK = Typed({"disabled": searched, "allowlist": network_access})
SKILL = Typed({"skill_reference inline": searched})
NEW_CONTAINER = Fields({"network_policy": NETWORK, "skills": SKILL, "id": stored("container")})
SHELL = Typed({"local": data, "container_auto container_reference": both(tool("shell"), NEW_CONTAINER)})
TOOL = Typed(
    {
        # The client runs these, but for the clock and a search among the call's own tools.
        "function custom local_shell apply_patch computer computer_use computer_use_preview tool_search "
        "clock": Fields({"function custom format": data}),
        "shell": Fields({"environment": SHELL}),
        "video_read": video_read,
        "web_search": web_search,
        "mcp": server_at("server_url", "connector_id", "tunnel_id", within=searched),
        "code_interpreter": both(tool("code_interpreter"), Fields({"container": container})),
    },
    other=tool_by_type,
)
TOOL.add({"namespace": Fields({"tools": TOOL})})
TOOL_UPDATE = Fields({"remove reference": data, "definition": TOOL}, other=unknown_field)
TOOL_UPDATE.add({"add replace": TOOL_UPDATE})

PARTS = {
    "text input_text output_text refusal summary_text reasoning_text encrypted_content": Fields(
        {"logprobs": data}
    ),
    "input_image image_url input_file file computer_screenshot input_video_reference": searched,
    "input_audio": Fields({"data": url_or_text, "input_audio": Fields({"data": url_or_text})}),
}
PART = Typed(PARTS)
CONTENTS: Table = {
    "content output summary": PART,
    "arguments input action actions operation": data,
    "tools": TOOL,
}
WHOLE_ITEM, LOOKED_UP = Fields(CONTENTS), Fields({**CONTENTS, "id": stored_item})
ITEM = Typed(
    {
        **PARTS,
        "-": item_with(),
        "message agent_message": item_with("content"),
        "reasoning compaction compaction_summary context_compaction": item_with("encrypted_content"),
        "function_call custom_tool_call local_shell_call shell_call apply_patch_call computer_call "
        "tool_search_call function_call_output custom_tool_call_output local_shell_call_output "
        "apply_patch_call_output computer_call_output clock_call clock_call_output": item_with(
            "call_id", "arguments", "action", "output"
        ),
        "tool_search_output additional_tools": item_with("tools", "call_id"),
        "configuration_update": Fields({"tools": TOOL_UPDATE}),
        "shell_call_output multi_agent_call_output": Fields({"output": data}),
        "compaction_trigger reasoning_deadline current_time_reminder multi_agent_call program program_output "
        "video_metadata_call video_metadata_call_output video_read_call video_read_call_output": searched,
        # The provider keeps what its own tools found, and puts it back by the ID.
        "item_reference web_search_call file_search_call code_interpreter_call image_generation_call "
        "mcp_call mcp_list_tools mcp_approval_request mcp_approval_response": Fields(
            {"id approval_request_id": stored_item, "action results tools error": data}
        ),
    }
)
STORED_PROMPT = Fields({"id": stored("prompt"), "variables": Fields(other=PART)})
MESSAGE = Fields(
    {"content": PART, "audio": Fields({"id": stored("audio")}), "tool_calls function_call": data}
)
GOOGLE = Fields(
    {"cached_content": stored("cache"), "thinking_config safety_settings thought_tag_marker": searched},
    other=unknown_field,
)
CALL = Call(
    {
        "instructions stream stop store background include metadata client_metadata user safety_identifier "
        "service_tier truncation parallel_tool_calls prompt_cache_key prompt_cache_retention logit_bias "
        "logprobs functions function_call modalities reasoning_effort verbosity encoding_format echo suffix "
        "endpoint personality": data,
        "reasoning text response_format tool_choice stream_options prediction audio image moderation "
        "context_management prompt_cache_options background_options access_programs storage_routing "
        "multi_agent thinking": searched,
        "model": model,
        "input items": item,
        "messages": MESSAGE,
        "tools": TOOL,
        "prompt": prompt,
        "conversation": stored("conversation"),
        "previous_response_id": stored("response"),
        "web_search_options": tool("web_search"),
        "input_file_id": both(stored("file"), unread_batch),
        "network_policy": NETWORK,
        "data_sources": Typed(
            {}, other=both(tool_by_type, Fields({"parameters": Fields({"endpoint": url_or_text})}))
        ),
        "google": GOOGLE,
        "extra_body": Fields({"google": GOOGLE}, other=unknown_field),
    }
)
