"""Names the operation of a request to AWS, and types its parameters. It runs in the front, with no I/O.

The broker says which services the request could be for. The answer is the operation, or what is wanted
first: the services' models, which are then kept, or the body, which an upload never needs.
"""

import hashlib
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes

import msgspec

from fumehood.protocols import attributes
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws import markup, query, rest
from fumehood.protocols.aws.head import CBOR, FORM, Head, pairs
from fumehood.protocols.aws.model import Model, Shape
from fumehood.protocols.aws.values import from_json, unknown
from fumehood.protocols.http import Headers, end_to_end

MODELS: dict[str, Model] = {}
ROUTES: dict[str, list[rest.Route]] = {}


class RequestHead(Protocol):
    method: str
    target: bytes
    headers: Headers


class BodyWanted(Exception):
    pass


def read(
    request: RequestHead, body: bytes, complete: bool, settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    for name, packed in settings.get("models", {}).items():
        if name not in MODELS:
            model = MODELS[name] = msgspec.msgpack.decode(packed, type=Model)
            restful = model.metadata.speaks("rest-json", "rest-xml")
            ROUTES[name] = [rest.Route(model, operation) for operation in model.operations if restful]
    if not all(name in MODELS for name in settings["services"]):
        return {"wanted": "models"}, {}
    try:
        head = Head(request.method, request.target, end_to_end(request.headers), settings["bucket"])
        return RequestReader(head, body if complete else None).of(settings["services"]), {}
    except BodyWanted:
        return {"wanted": "body"}, {}
    except Unreadable as why:
        return {}, {"params": str(why)}
    except UnicodeError:
        return {}, {"params": "it is not valid UTF-8"}


class RequestReader:
    def __init__(self, head: Head, whole: bytes | None) -> None:
        self.head, self.whole = head, whole
        self.digest = ""  # of the body, if it was read

    def body(self, parsed: bool = True) -> bytes:
        headers = self.head.headers
        charset = attributes.CHARSET.search(headers.get("content-type", "").lower().encode())
        if parsed and ("content-encoding" in headers or (charset and charset[1] != b"utf-8")):
            raise Unreadable("its body is compressed, in chunks or not in UTF-8")
        if self.whole is None:
            raise BodyWanted
        self.digest = hashlib.sha256(self.whole).hexdigest()
        return self.whole

    def of(self, services: list[str]) -> dict[str, Any]:
        head = self.head
        if "smithy-protocol" in head.headers or head.media_type.endswith("cbor"):
            raise Unreadable(f"it is in CBOR ({CBOR}), which the gateway does not read")
        at_root, form = head.segments == [""], head.media_type == FORM
        queried = [name for name in services if MODELS[name].metadata.speaks("query", "ec2")]
        if "x-amz-target" in head.headers:
            service, operation, params = self.by_target(services)
        elif queried and at_root and (form or "Action" in dict(head.query)):
            service, operation, params = self.by_action(queried)
        else:
            service, operation, params = self.by_route(services)
        return {"service": service, "operation": operation, "params": params, "digest": self.digest}

    def by_target(self, services: list[str]) -> tuple[str, str, dict[str, Any]]:
        head, headers = self.head, dict(self.head.headers)
        prefix, _, operation = headers.pop("x-amz-target").rpartition(".")
        plain = (head.method, head.segments, head.query) == ("POST", [""], [])
        if not (plain and head.media_type.startswith("application/x-amz-json-")):
            raise Unreadable("it has a target header, and could be another operation as well")
        named = [name for name in services if prefix and MODELS[name].metadata.target_prefix == prefix]
        service = exactly_one([name for name in named if operation in MODELS[name].operations])
        rest.check_headers(headers)
        return service, operation, self.json(MODELS[service], MODELS[service].input_of(operation))

    def by_action(self, services: list[str]) -> tuple[str, str, dict[str, Any]]:
        head, body = self.head, self.body()
        if head.method not in ("GET", "POST") or (body and (head.query or head.method == "GET")):
            raise Unreadable("it has parameters in both its query and its body, or the wrong method")
        rest.check_headers(head.headers)
        tree = query.tree_of(head.query or pairs(body))
        operation, version = str(tree.pop("Action", "")), tree.pop("Version", "")
        named = [name for name in services if MODELS[name].metadata.api_version == version]
        service = exactly_one([name for name in named if operation in MODELS[name].operations])
        model = MODELS[service]
        return service, operation, query.from_tree(model, model.input_of(operation), tree, operation)

    def by_route(self, services: list[str]) -> tuple[str, str, dict[str, Any]]:
        head = self.head
        fitting = {(name, r.name): r for name in services for r in rest.best_routes(ROUTES[name], head)}
        service, operation = exactly_one([":".join(names) for names in fitting]).split(":")
        model, route = MODELS[service], fitting[service, operation]
        params, shape, field = rest.from_head(model, route, head), route.shape, route.shape.payload
        member = shape.members[field] if field else model.operations[operation].input
        shape = model.shapes[member.shape] if member else shape
        if shape.eventstream:
            raise Unreadable("it is a stream of signed events")
        if head.method == "POST" and head.media_type in (FORM, "multipart/form-data") and service == "s3":
            if self.body():
                raise Unreadable("it is a browser's upload")
        elif (
            head.method == "POST" and head.media_type == FORM and b"Action=" in unquote_to_bytes(self.body())
        ):
            raise Unreadable("it has a form, and could be another operation as well")
        if shape.type == "blob":
            if "x-amz-content-sha256" not in head.headers:  # then only the body itself gives its hash
                self.body(parsed=False)
            return service, operation, params
        # With no body, Content-Encoding describes the object that is yet to come.
        if not (body := self.body(parsed=bool(self.whole))):
            return service, operation, params
        if shape.type == "string":
            value: Any = body.decode()
        elif model.metadata.speaks("rest-json"):
            value = self.json(model, shape)
        else:
            root = markup.parse(body)
            if not member or root.name != model.name_of(member, field or member.shape):
                raise unknown(root.name)
            value = markup.from_xml(model, shape, root)
        return service, operation, params | ({field: value} if field else value)

    def json(self, model: Model, shape: Shape) -> Any:
        value = attributes.read_json_body(b"application/json", self.body() or b"{}")
        return from_json(model, shape, value, "body")


def exactly_one(names: list[str]) -> str:
    if len(names) > 1:
        raise Unreadable(f"it could be either of {names[0]} and {names[1]}")
    if not names:
        raise Unreadable("it is no operation that the gateway's botocore knows")
    return names[0]


def enough(_prefix: bytes) -> bool:
    """The first look is at the head alone, so that a denied upload is never invited."""
    return True
