"""Gemini's generateContent and its kin, also on Vertex and in Code Assist; and its Interactions API."""

from typing import Any

from fumehood.protocols.model_calls.references import fetched, mcp_server, stored, unread_batch
from fumehood.protocols.model_calls.shapes import (
    Call,
    Fields,
    Typed,
    add_tool,
    both,
    data,
    fold,
    searched,
    server_at,
    tool,
    tool_by_key,
    tool_by_type,
    unknown_field,
)
from fumehood.protocols.model_calls.walk import Walk


def remote_server(walk: Walk, value: Any) -> None:
    """Its address is one level down."""
    if isinstance(value, list):
        return walk.each(remote_server, value)
    keys = value if isinstance(value, dict) else {}
    if not any(fold(key) == "streamablehttptransport" and isinstance(keys[key], dict) for key in keys):
        add_tool(walk, "mcp")
    SERVER(walk, value)


AT_URL = server_at("url", within=Fields({"url": mcp_server}))
SERVER = Fields({"streamable_http_transport": AT_URL})
RETRIEVAL = Fields(
    {"external_api": Fields({"endpoint": fetched}), "vertex_ai_search": Fields({"engine": stored("corpus")})}
)
TOOL = Fields(
    {
        "function_declarations": data,
        "computer_use": searched,
        "mcp_servers": remote_server,
        "retrieval": both(tool("retrieval"), RETRIEVAL),
    },
    other=tool_by_key,
)
PART = Fields(
    {
        "text thought thought_signature function_call executable_code code_execution_result tool_call "
        "tool_response part_metadata": data,
        "inline_data file_data media_resolution media_processing audio_transcription video_metadata "
        "audio_metadata image_metadata speech_metadata document_metadata spreadsheet_metadata": searched,
    },
    other=unknown_field,
)
PART.add({"function_response": Fields({"response": data, "parts": PART})})
CONTENT = Fields({"role": data, "parts": PART}, other=unknown_field)
CALL = Call(
    {
        "model project user_prompt_id session_id enabled_credit_types labels metadata service_tier store "
        "continuation_token task_type title display_name priority": data,
        "generation_config safety_settings tool_config model_armor_config cache_control output_config "
        "embed_content_config auto_truncate instances parameters webhook_config": searched,
        "contents content system_instruction": CONTENT,
        "tools": TOOL,
        "cached_content": stored("cache"),
    }
)
BATCH_INPUT = Fields(
    {"requests": CALL, "file_name": both(stored("file"), unread_batch)}, other=both(searched, unread_batch)
)
CALL.add({"request requests generate_content_request batch": CALL, "input_config": BATCH_INPUT})

REPLAYED = (
    "code_execution",
    "file_search",
    "google_maps",
    "google_search",
    "mcp_server_tool",
    "processing",
    "retrieval",
    "tool_search",
    "url_context",
)
STEP = Typed({})
STEP.add(
    {
        "text image audio video document": searched,
        "- user_input system_input model_output thought": Fields({"content summary": STEP}),
        "function_call": Fields({"arguments": data}),
        "function_result": Fields({"result": Typed({"image audio video document": searched}, other=data)}),
        # What a tool once did, repeated in full.
        **{f"{name}_call {name}_result": data for name in REPLAYED},
    }
)
INTERACTION = Call(
    {
        "model stream store background system_instruction labels service_tier continuation_token input_mode "
        "response_mime_type response_modalities": data,
        "generation_config safety_settings agent_config webhook_config": searched,
        "response_format": Fields({"properties items anyOf $defs": data}),  # it may be a schema itself
        "input": STEP,
        "tools": Typed(
            {"function computer_use tool_search": searched, "mcp_server": AT_URL},
            other=tool_by_type,
        ),
        "agent environment": tool_by_key,
        "cached_content": stored("cache"),
        "previous_interaction_id": stored("response"),
    }
)
