"""A refusal in each protocol's own words, which clients report and do not retry."""

import re
from html import escape

import msgspec

from fumehood.broker.services.aws.catalogue import by_signing_name
from fumehood.ipc.gateway.messages import Request, Response
from fumehood.protocols import http
from fumehood.protocols.aws.head import CBOR

DENIED = {"s3": "AccessDenied", "xml": "AccessDenied", "ec2": "UnauthorizedOperation"}
XML = {
    "s3": "<Error>{}</Error>",
    "xml": "<ErrorResponse><Error><Type>Sender</Type>{}</Error></ErrorResponse>",
    "ec2": "<Response><Errors><Error>{}</Error></Errors></Response>",
}


def dialect(request: Request, signing_name: str) -> str:
    if http.value_of(request.headers, b"smithy-protocol"):
        return "cbor"
    if http.value_of(request.headers, b"x-amz-target"):
        return "json"
    if signing_name in ("s3", "ec2", ""):
        return signing_name or "s3"
    protocols = ("query", "rest-xml") if request.target.partition(b"?")[0] == b"/" else ("rest-xml",)
    services = by_signing_name().get(signing_name, {}).values()
    return "xml" if any(service.speaks(*protocols) for service in services) else "json"


def denial(request: Request, signing_name: str, status: int, message: str) -> Response:
    kind, failed = dialect(request, signing_name), status == 502
    code = "BadGateway" if failed else DENIED.get(kind, "AccessDeniedException")
    message = re.sub(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", "?", message[:2000])
    if kind in XML:
        headers = [(b"Content-Type", b"application/xml")]
        body = XML[kind].format(f"<Code>{code}</Code><Message>{escape(message)}</Message>").encode()
    elif kind == "json":
        headers = [(b"Content-Type", b"application/x-amz-json-1.1"), (b"x-amzn-ErrorType", code.encode())]
        body = msgspec.json.encode({"__type": code, "message": message})
    else:
        headers = [(b"Content-Type", b"application/cbor"), (b"smithy-protocol", CBOR[7:].encode())]
        texts = [text.encode() for text in ("__type", code, "message", message)]
        body = b"\xa2" + b"".join(b"\x79" + len(text).to_bytes(2) + text for text in texts)  # a map of two
    status, phrase = (502, b"Bad Gateway") if failed else (403, b"Forbidden")
    return Response(status, phrase, headers, len(body), body)
