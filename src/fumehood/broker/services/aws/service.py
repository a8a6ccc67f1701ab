"""The broker's side of a call to AWS. It signs for the service and region that were decided, no other."""

import asyncio
import hashlib
import re
import time
from typing import Any
from urllib.parse import quote

from fumehood.broker.exchange import Outgoing
from fumehood.broker.failures import NoSecret
from fumehood.broker.gateway import Gateway
from fumehood.broker.services.aws import catalogue, s3, signing
from fumehood.broker.services.aws.credential import AwsCredential
from fumehood.broker.services.aws.denials import denial
from fumehood.broker.services.http import Call, HttpService
from fumehood.errors import FumehoodError
from fumehood.ipc.gateway.link import Stream
from fumehood.ipc.gateway.messages import MAX_INLINE_BODY, Inspect, Request, Response
from fumehood.model import Action, Decision
from fumehood.policy.protocols.aws.hosts import Place, places_of
from fumehood.policy.services import Endpoint
from fumehood.protocols import attributes, http, scrub
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.head import Head

MAX_HOSTS = 256  # whose connections are kept: every bucket is a host
DIGEST = re.compile(r"[0-9a-f]{64}")
UNHASHED = ("UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
CHECKSUMS = (b"x-amz-checksum-", b"x-amz-crc32")
APIS: dict[str, catalogue.Api] = {}


class AwsCall(Call):
    head: Head
    scope: signing.Scope
    digest: str  # of the body, as it is signed

    def respond(self, response: Response) -> None:
        if response.length is None:  # scrubbing may have decompressed it
            response.headers = [h for h in response.headers if not h[0].lower().startswith(CHECKSUMS)]
        super().respond(response)


class AwsService(HttpService):
    """One host. With no `url`, the first one hands each call on to the one for that call's host."""

    call_class = AwsCall
    credential = AwsCredential

    def __init__(self, gateway: Gateway, endpoint: Endpoint, places: frozenset[Place] = frozenset()) -> None:
        super().__init__(gateway, endpoint)
        self.places = places
        self.hosts: dict[str, AwsService] = {}

    def close(self) -> None:
        super().close()
        for service in self.hosts.values():
            service.close()

    async def answer(self, stream: Stream, first: Any) -> None:
        if self.places or self.routes[0].settings.url:
            return await super().answer(stream, first)
        host = self.gateway.hosts.get(first.connection, "")
        if places := places_of(host):
            if host not in self.hosts:
                if len(self.hosts) >= MAX_HOSTS:
                    self.hosts.pop(next(iter(self.hosts))).close()
                self.hosts[host] = AwsService(self.gateway, Endpoint(host, 443, True, "", host), places)
                self.hosts[host].routes = self.routes
            await self.hosts[host].answer(stream, first)

    def locate(self, call: Call) -> str:
        """In place of HTTP's checks of the path, which would refuse lawful keys."""
        return ""

    async def decide(self, call: Call, request: Outgoing, path: str) -> Decision:
        assert isinstance(call, AwsCall)
        try:
            call.actions = await self.read(call, request)
        except Unreadable as why:
            remedy = "no rule can allow this: send the plain, signed request that boto3 would"
            raise http.Unacceptable("unreadable", f"the request is refused: {why}", remedy=remedy) from None
        return await super().decide(call, request, path)

    async def describe(self, call: Call, path: str, everything: bool = False) -> list[Action]:
        return call.actions

    async def read(self, call: AwsCall, request: Outgoing) -> list[Action]:
        """Also rewrites the target in the one way that every server reads as it was decided."""
        bucket = max((place.bucket for place in self.places), default="")
        head = call.head = Head(request.method, request.target, request.headers, bucket)
        call.scope, services = self.scope_of(call)
        if request.websocket:
            raise Unreadable("it opens a WebSocket")
        found = await self.parse_in_front(call, {"services": services, "bucket": bucket})
        service, operation, params = found.get("service"), str(found.get("operation")), found.get("params")
        if service not in services or operation not in APIS[service].operations or type(params) is not dict:
            raise Unreadable("it could not be inspected")
        is_s3, inner = service == "s3", "/".join(head.path).split("/")
        if not is_s3 and ("" in head.path[:-1] or "." in inner or ".." in inner):
            raise Unreadable("its path has an empty or a dot segment")
        account = max((place.account for place in self.places), default="")
        if account and service == "s3control" and params.get("AccountId", account) != account:
            raise Unreadable("it names another account than its host's")
        call.digest = self.digest_of(call, request, found.get("digest"), operation in APIS[service].uploads)
        if "x-amz-content-sha256" in head.headers or call.scope.name == "s3":
            request.headers = http.without(request.headers, b"x-amz-content-sha256")
            request.headers.append((b"X-Amz-Content-SHA256", call.digest.encode()))
        target = "/" + "/".join(quote(segment, "/" if is_s3 else "") for segment in head.path)
        request.target = (f"{target}?{signing.query_of(head.query)}" if head.query else target).encode()
        place = f"{call.route.name}/{call.scope.region}"
        if is_s3:
            return s3.actions(place, operation, params, head)
        return [Action(f"aws:{service}:{operation}", place, {"params": params})]

    def scope_of(self, call: AwsCall) -> tuple[signing.Scope, list[str]]:
        """The client's own signature serves only to name the region, and the services it could mean."""
        signed = signing.CREDENTIAL.match(call.head.headers.get("authorization", ""))
        if not signed or signed[1] != call.route.credential.stand_in:
            raise Unreadable("it is not signed with Signature Version 4 and the sandbox's keys")
        scope = signing.Scope(signed[2], signed[3])
        services = catalogue.services_for(scope.name, scope.region, self.places)
        if self.places and not services:
            raise Unreadable("it is signed for another service or region than its host's")
        if not services:
            raise Unreadable("it is signed for a service that the gateway's botocore does not know")
        return scope, services

    async def parse_in_front(self, call: Call, settings: dict[str, Any]) -> dict[str, Any]:
        """The front may first ask for the services' models, and then for the body."""
        for name in settings["services"]:
            if name not in APIS:
                APIS[name] = await asyncio.to_thread(catalogue.load, name)
        most, models = MAX_INLINE_BODY, dict[str, bytes]()
        while True:
            order = Inspect(reader="aws", most=most, settings=settings | {"models": models})
            found = await self.ask_front(call, order)
            if found.unreadable:
                raise Unreadable(next(iter(found.unreadable.values()))[:200])
            wanted = found.attributes.get("wanted")
            if wanted == "models" and most and not models:
                models = {name: APIS[name].packed for name in settings["services"]}
            elif wanted == "body" and most and (call.request.length or 0) <= attributes.MAX_BODY:
                most, models = 0, {}
            elif wanted:
                raise Unreadable(f"its body must be read, and is over {attributes.MAX_BODY >> 20} MiB")
            else:
                return found.attributes

    def digest_of(self, call: AwsCall, request: Outgoing, read: object, upload: bool) -> str:
        """A body that holds parameters is signed as it was read. An upload keeps the client's hash."""
        headers = call.head.headers
        stated = headers.get("x-amz-content-sha256", "")
        if stated and not (stated in UNHASHED or DIGEST.fullmatch(stated)):
            raise Unreadable("its chunks are signed one by one; turn off the client's payload signing")
        if not re.fullmatch(r"(x-amz-checksum-\w+)?", headers.get("x-amz-trailer", "")):
            raise Unreadable("it has a trailer that is no checksum")
        if upload and stated:
            return stated
        if stated.startswith("STREAMING"):
            raise Unreadable("it is in chunks, and is no upload")
        if request.body is not None:
            return hashlib.sha256(request.body).hexdigest()
        if not isinstance(read, str) or not DIGEST.fullmatch(read):
            raise Unreadable("it could not be inspected")
        return read

    async def authenticate(self, call: Call, request: Outgoing) -> None:
        credential = call.route.credential
        assert isinstance(call, AwsCall) and isinstance(credential, AwsCredential)
        try:
            keys = await credential.keys()
        except FumehoodError as error:
            raise NoSecret(error.message, error.remedy) from None
        request.headers = scrub.ask_for_readable(request.method, request.headers)
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        request.headers = signing.sign(request, keys, call.scope, call.digest, now)

    def fail(self, call: Call, error: Exception) -> None:
        if not call.actions:
            region, name = claimed_scope(call.request)
            place = f"{call.route.name}/{region or 'unknown'}"
            call.actions = [Action(f"aws:{name or 'unknown'}:Unknown", place)]
        super().fail(call, error)

    def refuse(self, call: Call, status: int, decision: Decision) -> None:
        if not call.answered:
            message = f"Fumehood: {decision.reason} (event {decision.event})"
            call.respond(denial(call.request, claimed_scope(call.request).name, status, message))


def claimed_scope(request: Request) -> signing.Scope:
    signed = signing.CREDENTIAL.match(http.value_of(request.headers, b"authorization").decode("latin-1"))
    return signing.Scope(signed[2], signed[3]) if signed else signing.Scope("", "")
