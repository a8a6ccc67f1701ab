"""Requests made by botocore's own serializers read back as they were meant, and doubtful ones not at all."""

import base64
import functools
import random
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import botocore.serialize
import botocore.session
import pytest

from fumehood.broker.exchange import Outgoing
from fumehood.broker.services.aws import catalogue, s3, signing
from fumehood.broker.services.aws.denials import denial
from fumehood.policy.protocols.aws.credentials import credential_operations
from fumehood.protocols import aws
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.head import Head

pytestmark = pytest.mark.once
SERVICES = [
    "s3",
    "ec2",
    "iam",
    "sns",
    "rds",
    "sqs",
    "dynamodb",
    "lambda",
    "apigateway",
    "route53",
    "cloudfront",
]
FORM = {"content-type": "application/x-www-form-urlencoded"}
TARGET = {"content-type": "application/x-amz-json-1.0", "x-amz-target": "AmazonSQS.CreateQueue"}
RUN = "Action=RunInstances&Version=2016-11-15&MinCount=1&MaxCount=2"
DELETE = "<Delete><Object><Key>a</Key></Object></Delete>"
INVOKE = "/2015-03-31/functions/a/invocations"
ADDED = ("ContentLength", "SourceRegion", "Expires")  # framing, and what boto3 adds to the models or retypes
api = functools.cache(catalogue.load)


@functools.cache
def model_of(service):
    return botocore.session.Session().get_service_model(service)


def read(services, method, target, headers=(), body=b"", bucket=""):
    headers = [(name.encode(), str(value).encode()) for name, value in dict(headers).items()]
    request = SimpleNamespace(method=method, target=target.encode(), headers=headers)
    settings = {"services": services.split(), "bucket": bucket}
    settings["models"] = {name: api(name).packed for name in services.split()}
    return aws.read(request, body.encode() if isinstance(body, str) else body, True, settings)


def sample(shape, rng, depth=0, plain=False):
    """A value as boto3 takes it, and as rules should see it."""
    kind = shape.type_name
    if kind == "structure":
        given, seen = {}, {}
        for name, member in shape.members.items():
            location = member.serialization.get("location")
            wanted = name in shape.required_members or (depth < 3 and rng.random() < 0.4)
            if wanted and depth < 8 and name not in ADDED and not member.metadata.get("jsonvalue"):
                given[name], seen[name] = sample(member, rng, depth + 1, location in ("header", "headers"))
                if member.type_name == "blob" and shape.serialization.get("payload") == name:
                    del seen[name]
        return given, seen
    if kind == "list":
        items = [sample(shape.member, rng, depth + 1, plain) for _ in range(rng.randint(1, 2))]
        return [item[0] for item in items], [item[1] for item in items]
    if kind == "map":
        given, seen = sample(shape.value, rng, depth + 1, plain)
        return {"k1": given}, {"k1": seen}
    if kind == "timestamp":
        seconds = rng.randrange(2**31)
        return datetime.fromtimestamp(seconds, UTC), seconds
    if kind == "blob":
        return (data := rng.randbytes(5)), base64.b64encode(data).decode()
    text = "x" + "".join(rng.choices("abc" if plain else 'ab /.+%&=;<>"é€', k=4)) + "x"
    value = {"string": text, "boolean": rng.random() < 0.5, "float": 1.5, "double": -0.25}
    return (value.get(kind, rng.randrange(1000)),) * 2


def pruned(value):
    """The query protocols send nothing for an empty structure."""
    if isinstance(value, dict):
        return {key: inner for key, item in value.items() if (inner := pruned(item)) not in ({}, [])}
    return [inner for item in value if (inner := pruned(item)) != {}] if isinstance(value, list) else value


def has_gap(value):
    if isinstance(value, list):
        return any(pruned(item) == {} or has_gap(item) for item in value)
    return isinstance(value, dict) and any(map(has_gap, value.values()))


def serialized(service, operation, params):
    model = model_of(service)
    serializer = botocore.serialize.create_serializer(model.protocol, include_validation=False)
    request = serializer.serialize_to_request(params, model.operation_model(operation))
    request.pop("host_prefix", None)
    botocore.awsrequest.prepare_request_dict(request, "https://aws.test")
    return botocore.awsrequest.create_request_object(request).prepare()


@pytest.mark.parametrize("service", SERVICES)
def test_every_operation_reads_back_as_botocore_wrote_it(service):
    rng, wrong = random.Random(5), {}
    for operation in sorted(api(service).operations):
        shape = model_of(service).operation_model(operation).input_shape
        given, seen = sample(shape, rng) if shape else ({}, {})
        if has_gap(given) and model_of(service).protocol in ("query", "ec2"):
            continue
        request = serialized(service, operation, given)
        target = request.url.removeprefix("https://aws.test")
        found, why = read(service, request.method, target, request.headers, request.body or b"")
        if (found.get("operation"), pruned(found.get("params"))) != (operation, pruned(seen)):
            wrong[operation] = why or (found, seen)
    assert not wrong


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (("ec2", "POST", "/?Action=DescribeInstances", FORM, RUN), "both"),
        (("ec2", "POST", "/", FORM | {"x-amz-target": "A.B"}, RUN), "target header"),
        (("ec2", "POST", "/", FORM, RUN + "&MaxCount=9"), "repeated"),
        (("ec2", "POST", "/", FORM, RUN + "&Action=DescribeInstances"), "repeated"),
        (("ec2", "POST", "/", FORM, RUN + "&maxcount=9"), "not one of"),
        (("ec2", "POST", "/", FORM, RUN + "4294967296"), "wrong type"),
        (("ec2", "POST", "/", FORM, RUN + "&SecurityGroup.2=a"), "wrong type"),
        (("ec2", "POST", "/", FORM, RUN + "&" + "a." * 40 + "a=1"), "nested"),
        (("ec2", "POST", "/", FORM | {"content-encoding": "gzip"}, RUN), "compressed"),
        (("lambda", "POST", INVOKE, FORM, "Action=Other"), "has a form"),
        (("lambda", "POST", INVOKE, FORM, "%41ction=Other"), "has a form"),
        (("sqs", "POST", "/?Action=DeleteQueue", TARGET, "{}"), "another operation"),
        (("sqs", "POST", "/", TARGET, '{"QueueName": "a", "QueueName": "b"}'), "repeat"),
        (("sqs", "POST", "/", TARGET, '{"QueueName": 1}'), "wrong type"),
        (("sqs", "POST", "/", TARGET, '{"queueName": "a"}'), "not one of"),
        (("cloudwatch", "POST", "/service/a/operation/b", {"smithy-protocol": "rpc-v2-cbor"}), "CBOR"),
        (("rds docdb", "POST", "/", FORM, "Action=DescribeDBClusters&Version=2014-10-31"), "either"),
        (("s3", "GET", "/data?acl&policy"), "either"),
        (("s3", "GET", "/data/a?policy"), "not one of"),
        (("s3", "GET", "/data?prefix=a&prefix=b"), "repeated"),
        (("s3", "DELETE", "/data/a?uploadId="), "empty"),
        (("s3", "PUT", "/data/a?x-amz-acl=public-read"), "not one of"),
        (("s3", "PUT", "/data/a", {"x_amz_copy_source": "data/b"}), "not one of"),
        (("s3", "GET", "/data/a?X-Amz-Signature=0"), "presigned"),
        (("s3", "POST", "/data", {"content-type": "multipart/form-data; boundary=x"}), "browser"),
        (("s3", "POST", "/data?delete", {}, '<!DOCTYPE a [<!ENTITY b "c">]>' + DELETE), "DTD"),
        (("s3", "POST", "/data?delete", {}, DELETE.replace(">a<", ">a<!---->b<")), "comment"),
        (("s3", "POST", "/data?delete", {}, DELETE.replace("<Key>", "<Key>b</Key><Key>")), "repeated"),
        (("s3", "POST", "/data?delete", {}, "<a>" * 1000), "deep"),
        (("s3", "POST", "/data?delete", {}, DELETE.encode("utf-16")), "UTF-8"),
    ],
)
def test_a_doubtful_request_is_unreadable(request_, reason):
    found, why = read(*request_)
    assert not found and reason in why["params"]


def test_damaged_and_cut_bodies_never_raise():
    rng = random.Random(7)
    bodies = [("ec2", "/", FORM, RUN), ("s3", "/data?delete", {}, DELETE)]
    for service, target, headers, body in [*bodies, ("sqs", "/", TARGET, '{"tags": {"a": "b"}}')]:
        assert read(service, "POST", target, headers, body)[0]["operation"]
        for at in list(range(len(body))) * 5:
            for damaged in (
                body[:at].encode(),
                body[:at].encode() + rng.randbytes(1) + body[at + 1 :].encode(),
            ):
                found, why = read(service, "POST", target, headers, damaged)
                assert bool(found) != bool(why)


def test_the_model_is_asked_for_once_and_an_uploads_body_never(monkeypatch):
    monkeypatch.setattr(aws, "MODELS", {})
    put = SimpleNamespace(
        method="PUT", target=b"/a", headers=[(b"x-amz-content-sha256", b"UNSIGNED-PAYLOAD")]
    )
    settings = {"services": ["s3"], "bucket": "data"}
    assert aws.read(put, b"", False, settings)[0] == {"wanted": "models"}
    aws.read(put, b"", False, settings | {"models": {"s3": api("s3").packed}})
    assert aws.read(put, b"", False, settings)[0]["params"] == {"Bucket": "data", "Key": "a"}


@pytest.mark.parametrize(
    "source", ["", "data", "data/a+b", "arn:aws:s3:r:1:accesspoint/a/object/b", "data/a?acl"]
)
def test_a_doubtful_copy_source_is_unreadable(source):
    with pytest.raises(Unreadable):
        s3.actions(
            "aws/r", "CopyObject", {}, Head("PUT", b"/data/a", [(b"x-amz-copy-source", source.encode())])
        )


def test_operations_that_hand_out_keys_are_known_by_name_or_by_their_output():
    assert {
        "AssumeRole",
        "AssumeRoleWithSAML",
        "GetSessionToken",
        "GetFederationToken",
    } <= credential_operations("sts")
    assert {"CreateAccessKey", "CreateLoginProfile", "UpdateLoginProfile"} <= credential_operations("iam")
    assert credential_operations("s3") == {
        "CreateSession"
    } and "GetCallerIdentity" not in credential_operations("sts")
    assert "GetCredentialsForIdentity" in credential_operations("cognito-identity")


@pytest.mark.parametrize(
    ("service", "minting", "plain"),
    [
        ("sagemaker", "CreatePresignedDomainUrl CreatePresignedNotebookInstanceUrl", "CreateDomain"),
        ("iot", "CreateKeysAndCertificate", "CreateThing"),
        ("lightsail", "GetInstanceAccessDetails", "GetInstance"),
        ("cognito-idp", "AdminInitiateAuth AdminRespondToAuthChallenge", "AdminGetUser"),
        ("iam", "UploadSSHPublicKey UploadSigningCertificate", "ListSSHPublicKeys"),
    ],
)
def test_sign_in_links_certificates_and_uploaded_keys_count_as_credentials(service, minting, plain):
    assert set(minting.split()) <= credential_operations(service)
    assert plain in api(service).operations - credential_operations(service)


def test_a_form_that_names_no_action_is_only_a_body():
    assert read("lambda", "POST", INVOKE, FORM, "%41uction=Other")[0]["operation"] == "Invoke"


def test_a_client_that_speaks_cbor_can_read_its_denial():
    from botocore.parsers import create_parser

    request = SimpleNamespace(method="POST", headers=[(b"smithy-protocol", b"rpc-v2-cbor")])
    response = {"status_code": 403, "headers": {}, "body": denial(request, "monitoring", 403, "no").body}
    error = create_parser("smithy-rpc-v2-cbor").parse(response, None)["Error"]
    assert (error["Code"], error["Message"]) == ("AccessDeniedException", "no")


@pytest.mark.parametrize("name", ["s3", "lambda"])
def test_signatures_are_botocores(name):
    rng, keys = random.Random(3), signing.AccessKeys("FAKEID", "fake/secret", "fake-token")
    for _ in range(50):
        pairs = [("".join(rng.choices("a-b é", k=2)), rng.choice(["", "x/y", "1"])) for _ in range(3)]
        target = f"/a%20b/c%3Ad?{signing.query_of(pairs)}"
        request = botocore.awsrequest.AWSRequest(
            "PUT", "https://aws.test" + target, {"X-Amz-Meta-A": "b  c"}, b"x"
        )
        signer = botocore.auth.S3SigV4Auth if name == "s3" else botocore.auth.SigV4Auth
        signer = signer(botocore.credentials.Credentials(*keys), name, "eu-west-1")
        signer.add_auth(request)
        headers = [(key.encode(), value.encode()) for key, value in request.headers.items()]
        ours = Outgoing("PUT", urlsplit(request.url).netloc.encode(), target.encode(), headers, 1, b"x")
        scope, time = signing.Scope("eu-west-1", name), request.headers["X-Amz-Date"]
        signed = dict(signing.sign(ours, keys, scope, signer.payload(request), time))
        assert signed[b"Authorization"].decode() == request.headers["Authorization"]
