"""`aws:SERVICE:Operation`: its shape, and its spelling according to botocore's models."""

import os
import re
from collections.abc import Collection
from functools import cache
from importlib.util import find_spec

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.aws_hosts import data_folder, read_data
from fumehood.policy.reader import nearest, shown

SHAPE = r"aws:(?:[a-z0-9-]{0,64}\*|[a-z0-9-]{1,64}:(?:\*|[A-Za-z0-9]{1,128}\*?))"
LIKE = 'write it like "aws:s3:GetObject" or "aws:ec2:Describe*", with the names that boto3 uses'
# Further clients for an API that is one and the same on the wire. Rules use the remaining name.
ALIASES = {"docdb": "rds", "neptune": "rds", "wisdom": "qconnect", "sms-voice": "pinpoint-sms-voice"}
# Older names for a request that has a newer one, and two that go to other hosts than S3's.
LEFT_OUT = re.compile(
    r"s3:((Get|Put)Bucket(Lifecycle|Notification)|ListDirectoryBuckets|WriteGetObjectResponse)"
)


class _Model(msgspec.Struct):
    operations: dict[str, msgspec.Raw]


def check_pattern(pattern: str) -> None:
    if not re.fullmatch(SHAPE, pattern, re.IGNORECASE | re.ASCII):
        raise PolicyError(f"{shown(pattern)} matches no known action", LIKE)
    service, _, operation = pattern.removeprefix("aws:").partition(":")
    if (
        service in ALIASES
        or pattern == "aws:s3:DeleteObjects"
        or LEFT_OUT.fullmatch(f"{service}:{operation}")
    ):
        other = f"aws:{ALIASES[service]}:{operation}" if service in ALIASES else "aws:s3:DeleteObject"
        known = service in ALIASES or operation == "DeleteObjects"
        remedy = f"write {other!r}" if known else "use the operation's current name, or remove the rule"
        raise PolicyError(f"{shown(pattern)} would never match: no call is decided under that name", remedy)
    if find_spec("botocore"):
        folder = data_folder()
        _check_name(service, os.listdir(folder), "AWS service", "aws:{}:" + (operation or "*"))
        if operation.strip("*") and (operations := _operations(os.path.join(folder, service))):
            _check_name(operation, operations, f"operation of {service}", f"aws:{service}:{{}}")
    elif service != service.lower():
        raise PolicyError(f"{shown(pattern)} matches no known action", LIKE)


def _check_name(name: str, known: Collection[str], what: str, whole: str) -> None:
    start = name.removesuffix("*")
    if name not in known and (name == start or not any(one.startswith(start) for one in known)):
        spellings = {one.lower(): one for one in known}
        near = nearest(start, spellings)
        hint = f"; did you mean {whole.format(spellings[near])!r}?" if near else ""
        raise PolicyError(f"{shown(name)} is no {what}{hint}", f"{LIKE}; if it is new, upgrade botocore")


@cache
def _operations(folder: str) -> frozenset[str]:
    """Read as a file, since importing botocore takes a fifth of a second."""
    if not os.path.isdir(folder):
        return frozenset()
    model = read_data(os.path.join(folder, max(os.listdir(folder)), "service-2.json"))
    return frozenset(msgspec.json.decode(model, type=_Model).operations)
