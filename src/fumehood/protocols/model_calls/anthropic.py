"""Anthropic's Messages API, with its token counting and batches."""

from typing import Any

from fumehood.protocols.model_calls.references import mcp_server, stored
from fumehood.protocols.model_calls.shapes import (
    Call,
    Fields,
    Typed,
    add_tool,
    data,
    searched,
    server_at,
    tool_by_type,
)
from fumehood.protocols.model_calls.walk import Walk


def web_tool(walk: Walk, value: dict[str, Any]) -> None:
    add_tool(walk, value["type"], value.get("allowed_domains"))
    searched(walk, value)


def container(walk: Walk, value: Any) -> None:
    (CONTAINER if isinstance(value, dict) else stored("container"))(walk, value)


CONTAINER = Fields({"id": stored("container"), "skills": Typed({"anthropic custom": searched})})
TOOL = Typed(
    {
        # The client runs these. A tool search looks only at the call's own tools.
        "- custom bash text_editor computer computer_toolset browser_toolset memory wait "
        "tool_search_tool_bm25 tool_search_tool_regex": Fields({"input_examples configs": data}),
        "mcp_toolset": Fields({"configs tools": data}),  # it picks from a server of mcp_servers
        "web_search web_fetch": web_tool,
    },
    other=tool_by_type,
)
BLOCK = Typed({})
SOURCE = Typed({"base64 text url file": searched, "content": Fields({"content": BLOCK})})
TOOL_CHANGE = Typed(
    {
        "tool_definition": Fields({"definition": TOOL}),
        "tool_reference mcp_tool_reference mcp_toolset_reference": searched,
    }
)
BLOCK.add(
    {
        "text": Fields({"citations": data}),
        "image document": Fields({"source": SOURCE}),
        "tool_use server_tool_use mcp_tool_use": Fields({"input": data}),
        "tool_result mcp_tool_result search_result web_fetch_tool_result": Fields({"content": BLOCK}),
        "web_fetch_result": Fields({"url": data, "content": BLOCK}),
        "tool_addition tool_removal": Fields({"tool": TOOL_CHANGE}),
        "compaction": Fields({"tool_changes": BLOCK}),
        "thinking redacted_thinking tool_reference container_upload fallback": searched,
        # What a tool once gave, repeated in full.
        "web_search_tool_result web_fetch_tool_result_error advisor_tool_result tool_search_tool_result "
        "code_execution_tool_result bash_code_execution_tool_result text_editor_code_execution_tool_result "
        "mcp_tool_listing browser_state": data,
    }
)
CALL = Call(
    {
        "model stream stop_sequences prompt service_tier speed inference_geo anthropic_version "
        "anthropic_beta betas metadata diagnostics fallback_credit_token custom_id": data,
        "max_tokens temperature top_k top_p thinking tool_choice output_config output_format cache_control "
        "context_management compaction fallbacks resumption billing_policy": searched,
        "system": BLOCK,
        "messages": Fields({"content": BLOCK}),
        "tools": TOOL,
        "mcp_servers": server_at("url", within=Fields({"url": mcp_server})),
        "container": container,
        "thread": Typed({"create continue": searched}),
    }
)
CALL.add({"requests params": CALL})
