"""What the supervisor knows of AWS's services. It reads botocore's files, which the front cannot."""

import re
from functools import cache

import msgspec

from fumehood.policy import aws_hosts
from fumehood.policy.aws import ALIASES, LEFT_OUT
from fumehood.protocols.aws.model import Metadata, Model

MINTING = re.compile(
    r"sts:(AssumeR.*|Get.*Token)|s3:CreateSession|(ecr|ecr-public|codeartifact):GetAuthorizationToken"
    r"|iam:(CreateAccessKey|(Create|Update)LoginProfile|(Create|Reset)ServiceSpecificCredential)"
    r"|redshift(-serverless)?:Get(Cluster)?Credentials.*"
    r"|sagemaker:CreatePresigned.*Url|iot:CreateKeysAndCertificate|lightsail:GetInstanceAccessDetails"
    r"|cognito-idp:Admin(InitiateAuth|RespondToAuthChallenge)|iam:Upload(SSHPublicKey|SigningCertificate)"
)
SECRET_FIELD = re.compile(r".*secret_?(access_?)?key|(aws)?(session|security)_?token", re.IGNORECASE)


class Api(msgspec.Struct):
    packed: bytes  # the model, for the front
    operations: frozenset[str]
    minting: frozenset[str]  # the operations that hand out credentials
    uploads: frozenset[str]  # those whose body is no parameter


@cache
def by_signing_name() -> dict[str, dict[str, Metadata]]:
    found: dict[str, dict[str, Metadata]] = {}
    for name, (_, fields) in sorted(aws_hosts.services().items()):
        if name not in ALIASES:
            metadata = msgspec.convert(fields, Metadata)
            found.setdefault(metadata.signing_name or metadata.endpoint_prefix, {})[name] = metadata
    return found


def load(name: str) -> Api:
    """It blocks."""
    model = msgspec.json.decode(aws_hosts.read_data(aws_hosts.services()[name][0]), type=Model)
    model.operations = {
        key: op for key, op in model.operations.items() if not LEFT_OUT.fullmatch(f"{name}:{key}")
    }
    secret, minting, uploads = secret_shapes(model), set(), set()
    for key, operation in model.operations.items():
        if MINTING.fullmatch(f"{name}:{key}") or (operation.output and operation.output.shape in secret):
            minting.add(key)
        shape = model.input_of(key)
        if shape.payload and model.shapes[shape.members[shape.payload].shape].type == "blob":
            uploads.add(key)
    return Api(
        msgspec.msgpack.encode(model), frozenset(model.operations), frozenset(minting), frozenset(uploads)
    )


def secret_shapes(model: Model) -> set[str]:
    """Those that hold a secret key or a session token, at any depth."""
    holders: dict[str, list[str]] = {}
    waiting, found = [], set()
    for name, shape in model.shapes.items():
        for member in filter(None, (*shape.members.values(), shape.member, shape.value)):
            holders.setdefault(member.shape, []).append(name)
        if any(map(SECRET_FIELD.fullmatch, shape.members)):
            waiting.append(name)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += holders.get(name, [])
    return found
