"""`aws:SERVICE:Operation`: its shape, and its spelling according to botocore's models."""

import re
from collections.abc import Collection

from fumehood.errors import PolicyError
from fumehood.policy.protocols.aws.models import is_installed, list_folders, model_of
from fumehood.policy.reader import did_you_mean, shown

SHAPE = r"aws:(?:[a-z0-9-]{0,64}\*|[a-z0-9-]{1,64}:(?:\*|[A-Za-z0-9]{1,128}\*?))"
LIKE = 'write it like "aws:s3:GetObject" or "aws:ec2:Describe*", with the names that boto3 uses'
# Further clients for an API that is one and the same on the wire. Rules use the remaining name.
ALIASES = {"docdb": "rds", "neptune": "rds", "wisdom": "qconnect", "sms-voice": "pinpoint-sms-voice"}
# Older names for a request that has a newer one, and two that go to other hosts than S3's.
LEFT_OUT = re.compile(
    r"s3:((Get|Put)Bucket(Lifecycle|Notification)|ListDirectoryBuckets|WriteGetObjectResponse)"
)
# Requests that two services' models both describe, and the name that they are decided under.
TAGGING = ("TagResource", "UntagResource")
SHARED = {
    "signer-data:GetRevocationStatus": "signer:GetRevocationStatus",
    **{f"lambda-microvms:{name}": f"lambda:{name}" for name in (*TAGGING, "ListTags")},
    **{
        f"greengrass:{name}": f"greengrassv2:{name}"
        for name in (
            *(*TAGGING, "ListTagsForResource", "GetConnectivityInfo", "UpdateConnectivityInfo"),
            *(
                "AssociateServiceRoleToAccount",
                "DisassociateServiceRoleFromAccount",
                "GetServiceRoleForAccount",
            ),
        )
    },
}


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
    if is_installed():
        _check_name(service, list_folders(), "AWS service", "aws:", ":" + (operation or "*"))
        if operation.strip("*") and (operations := model_of(service).operations):
            _check_name(operation, operations, f"operation of {service}", f"aws:{service}:")
    elif service != service.lower():
        raise PolicyError(f"{shown(pattern)} matches no known action", LIKE)


def _check_name(name: str, known: Collection[str], what: str, before: str, after: str = "") -> None:
    start = name.removesuffix("*")
    if name not in known and (name == start or not any(one.startswith(start) for one in known)):
        hint = did_you_mean(start, known, before, after)
        raise PolicyError(f"{shown(name)} is no {what}{hint}", f"{LIKE}; if it is new, upgrade botocore")


def check_allowed(pattern: str) -> None:
    """A deny rule on such a name holds, since the call has that effect."""
    if (other := SHARED.get(pattern.removeprefix("aws:"))) and _is_known(other):
        message = f"{shown(pattern)} would never match: the same request is decided as 'aws:{other}'"
        raise PolicyError(message, f"write 'aws:{other}'")


def _is_known(call: str) -> bool:
    service, _, operation = call.partition(":")
    return is_installed() and operation in model_of(service).operations
