"""The OpenAPI document, made from the operations and the types that check their requests."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

import fumehood
from fumehood.apps.service import shapes
from fumehood.apps.service.operation import BYTES, JSON, TAR, Operation
from fumehood.apps.service.refusal import HEADERS, STATUSES

Json = dict[str, Any]
REFERENCE = "#/components/schemas/{name}"
SCHEMES = {
    "run": "Runs commands. A server on a Unix socket may have none.",
    "approver": "Answers approvals and lists sandboxes. It can run nothing.",
}


@cache
def document(operations: Sequence[Operation]) -> Json:
    named = [shapes.Error, *(kind for op in operations for kind in (op.gives, op.body, op.query))]
    types = [kind for kind in dict.fromkeys(named) if kind is not None and not isinstance(kind, str)]
    references, components = msgspec.json.schema_components(types, ref_template=REFERENCE)
    schemas: dict[Any, Json] = dict(zip(types, references, strict=True))
    queries = {kind: components.pop(kind.__name__) for kind in {op.query for op in operations} if kind}

    def content(kind: Any) -> Json:
        if kind is None:
            return {}
        if not isinstance(kind, str):
            return {"content": {JSON: {"schema": schemas[kind]}}}
        binary = {"schema": {"type": "string", "format": "binary"}}
        return {"content": {kind: binary if kind in (BYTES, TAR) else {}}}

    paths: dict[str, Json] = {}
    for op in operations:
        responses = {str(op.status): {"description": "Done", **content(op.gives)}}
        if "end" in op.resumes:
            responses["204"] = {"description": "The reader has had every event"}
        responses |= {str(code): {"$ref": f"#/components/responses/{code}"} for code in failures(op)}
        paths.setdefault(op.path, {})[op.method.lower()] = {
            "operationId": op.handler.__name__,
            "summary": op.handler.__doc__ or "",
            "security": [{role: []} for role in op.roles],
            "parameters": parameters(op, queries.get(op.query, {})),
            **({"requestBody": {"required": op.body != BYTES, **content(op.body)}} if op.body else {}),
            "responses": responses,
        }
    errors = {
        str(code): {
            "description": words,
            "headers": {name: {"schema": {"type": "string"}} for name in HEADERS.get(code, ())},
            **content(shapes.Error),
        }
        for code, words in STATUSES.items()
    }
    schemes = {role: {"type": "http", "scheme": "bearer", "description": w} for role, w in SCHEMES.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fumehood", "version": fumehood.__version__},
        "paths": paths,
        "components": {"schemas": components, "responses": errors, "securitySchemes": schemes},
    }


def failures(op: Operation) -> list[int]:
    codes = {403, 503}
    codes |= {401} if op.roles else set()
    codes |= {400, 404, 409, 413, 422, 429} if op.body or "{id}" in op.path else set()
    codes |= {408, 415} if op.body else set()
    return sorted(codes)


def parameters(op: Operation, query: Json) -> list[Json]:
    found: list[Json] = [
        {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
        for name, schema in query.get("properties", {}).items()
    ]
    if "{id}" in op.path:
        found.append({"name": "id", "in": "path", "required": True, "schema": {"type": "string"}})
    if op.resumes:
        found.append(
            {"name": "Last-Event-ID", "in": "header", "schema": {"type": "string", "pattern": op.resumes}}
        )
    return found
