"""Every operation that botocore knows, sent where botocore sends it, is read as that operation."""

import functools
import gc
import re
from types import SimpleNamespace
from urllib.parse import urlsplit

import botocore.awsrequest
import botocore.serialize
import msgspec
import pytest
from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError
from botocore.model import ServiceModel

from fumehood.broker.services.aws import catalogue
from fumehood.policy.protocols.aws import AwsSettings, models
from fumehood.policy.protocols.aws import hosts as aws_hosts
from fumehood.policy.protocols.aws.names import ALIASES, LEFT_OUT, SHARED
from fumehood.protocols import aws

pytestmark = pytest.mark.once
ACCOUNT = "123456789012"
REFUSED = (  # what the gateway does not support, or this test cannot build
    r".* it is (in CBOR.*|a stream of signed events)"
    r"|(apigatewaymanagementapi|appconfigcloudextension|neptune-graph|signin):\w+ unknown host"
    r"|(codecatalyst|importexport):\w+ unknown scope"  # they do not use Signature Version 4
    r"|(cloudfront-keyvaluestore|s3tables):\w+ needs a resource to choose its host"
)
PLAIN = {"string": "x", "blob": b"x", "boolean": True, "timestamp": 0}


def data(*path):
    return msgspec.json.decode(models.read_data("/".join(path)))


def sample(shapes, name):
    shape = shapes[name]
    if shape["type"] == "list":
        return [sample(shapes, shape["member"]["shape"])]
    if shape["type"] == "map":
        return {"k": sample(shapes, shape["value"]["shape"])}
    return PLAIN.get(shape["type"], 1)


def in_head(description, operation):
    """The required parameters that can tell operations apart. Bodies are read back in test_aws.py."""
    use, shapes = description["operations"][operation].get("input"), description["shapes"]
    shape = shapes[use["shape"]] if use else {}
    members = {name: shape["members"][name] for name in shape.get("required", ())}
    return {name: sample(shapes, one["shape"]) for name, one in members.items() if "location" in one}


def services_at(name, model, endpoints, region, prefix, given):
    """Those that the gateway would try, or why it tries none."""
    try:
        endpoint = endpoints.resolve_endpoint(Region=region, **dict(given))
    except EndpointResolutionError:
        return "needs a resource to choose its host"
    schemes = [one for one in endpoint.properties.get("authSchemes", []) if one["name"] == "sigv4"]
    scheme = schemes[0] if schemes else {}
    host = ("" if name == "s3control" else prefix) + urlsplit(endpoint.url).hostname
    if not AwsSettings().claims(host, 443):
        return "unknown host"
    scope = scheme.get("signingName", model.signing_name), scheme.get("signingRegion", region)
    return catalogue.services_for(*scope, aws_hosts.places_of(host)) or "unknown scope"


def read(services, serializer, operation, params):
    """The name that the call is decided under, or why it is refused."""
    request = serializer.serialize_to_request(params, operation)
    request.pop("host_prefix", None)
    botocore.awsrequest.prepare_request_dict(request, "https://aws.test")
    body = request["body"]
    body = botocore.awsrequest.urlencode(body) if isinstance(body, dict) else body
    headers = [(key.encode(), str(value).encode()) for key, value in request["headers"].items()]
    target = request["url"].removeprefix("https://aws.test").encode()
    sent = SimpleNamespace(method=request["method"], target=target, headers=headers)
    models = {one: catalogue.load(one).packed for one in services if one not in aws.MODELS}
    settings = {"services": services, "bucket": "", "models": models}
    found, why = aws.read(sent, body.encode() if isinstance(body, str) else body, True, settings)
    return why.get("params") or f"{found['service']}:{found['operation']}"


def outcomes(name, partitions):
    path = aws_hosts.services()[name][0]
    model = ServiceModel(description := data(path), name)
    endpoints = EndpointProvider(data(path.rpartition("/")[0], "endpoint-rule-set-1.json"), partitions)
    find = functools.cache(functools.partial(services_at, name, model, endpoints))
    protocol = getattr(model, "resolved_protocol", model.protocol)
    serializer = botocore.serialize.create_serializer(protocol, include_validation=False)
    for operation in map(model.operation_model, model.operation_names):
        given = {one.name: one.value for one in operation.static_context_parameters}
        given.pop("UseS3ExpressControlEndpoint", None)  # it counts only for a directory bucket
        given |= {"AccountId": ACCOUNT} if name == "s3control" else {}
        way = (operation.endpoint or {}).get("hostPrefix", ""), tuple(given.items())
        found = [find(region, *way) for region in ("us-east-1", "eu-west-1")]
        refusals = [one for one in found if isinstance(one, str)]
        params = in_head(description, operation.name)
        yield operation.name, refusals[0] if refusals else read(found[0], serializer, operation, params)


def test_every_operation_is_read_as_itself_or_refused_for_a_documented_reason(monkeypatch):
    monkeypatch.setattr(aws, "MODELS", {})
    monkeypatch.setattr(aws, "ROUTES", {})
    monkeypatch.setattr(catalogue, "credential_operations", lambda name: None)  # not needed here, and slow
    partitions, wrong, right = data("partitions.json"), {}, 0
    gc.disable()  # the models are millions of objects
    try:
        for name in sorted(aws_hosts.services()):
            for operation, found in outcomes(name, partitions):
                call = f"{ALIASES.get(name, name)}:{operation}"
                if found == SHARED.get(call, call):
                    right += 1
                elif not (LEFT_OUT.fullmatch(call) or re.fullmatch(REFUSED, f"{call} {found}")):
                    wrong[call] = found
            aws.MODELS.clear()
            aws.ROUTES.clear()
            gc.collect(0)
    finally:
        gc.enable()
    print(right, "operations are read as themselves")
    assert not wrong
    assert right > 15_000
