"""A call to AWS, restated as the other operations whose effect it has."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from fumehood.model import Action
from fumehood.policy.conditions import Attributes
from fumehood.policy.kinds import Equivalent
from fumehood.policy.patterns import UnreadableError, WorkLimit
from fumehood.policy.protocols.aws.models import Shape, model_of
from fumehood.policy.protocols.aws.names import SHARED
from fumehood.policy.rule_types import Rule

# whole: all of the effect. start, part, end: steps towards it. change: it alters what the operation made.
Role = Literal["whole", "start", "part", "end", "change"]


class Restatement(Equivalent, frozen=True):
    """A condition on a parameter that the call leaves unknown is taken to hold."""

    unknown: frozenset[str]  # those parameters, in lower case
    role: Role

    @property
    def variant(self) -> Hashable:
        return self.unknown, self.role

    def restate(self, rule: Rule, for_budget: bool) -> Rule | None:
        when = {name: test for name, test in rule.when.items() if _parameter_of(name) not in self.unknown}
        if self.role == "change" and not any(map(_parameter_of, when)):
            return None
        # The start of an upload was judged by the other conditions. Nobody is asked about every part.
        judged = when != rule.when or rule.only is not None or (self.role, rule.effect) == ("part", "ask")
        if self.role in ("part", "end") and judged and not for_budget:
            return None
        return replace(rule, when=when, only=None)

    def is_charged(self, call: Action, summed: tuple[str, ...]) -> bool:
        """An upload in parts counts once, at its start, and its bytes as they are sent."""
        by_size = summed == ("params.ContentLength",)
        if self.role in (("start", "end") if by_size else ("part", "end")):
            return False
        for name in summed:
            if name.partition(".")[2].partition(".")[0].lower() in self.unknown:
                other = self.action.name
                raise UnreadableError(f"{call.name} can have the effect of {other}, and states no {name}")
        return True


def _parameter_of(attribute: str) -> str:
    """The outermost, in lower case; empty for an attribute that is not a parameter."""
    root, _, path = attribute.partition(".")
    return path.partition(".")[0].lower() if root == "params" else ""


class Way(msgspec.Struct, frozen=True):
    """How a call has the effect of `operation`. A parameter that both have is taken to mean the same."""

    operation: str
    role: Role = "whole"
    each: str = ""  # a list, with one effect for each item; or a structure that holds more parameters
    renamed: dict[str, str] = {}
    only: tuple[str, ...] | None = None  # the parameters that carry over, if not all
    given: tuple[str, ...] = ()  # it has the effect only with one of these parameters


def _each_other(*operations: str) -> list[tuple[str, Way]]:
    return [(one, Way(other)) for one in operations for other in operations if one != other]


def _all(calls: str, way: Way) -> list[tuple[str, Way]]:
    return [(call, way) for call in calls.split()]


GRANTS = ("ACL", "GrantFullControl", "GrantRead", "GrantReadACP", "GrantWrite", "GrantWriteACP")
UPLOADS = "s3:PutObject s3:CopyObject s3:CreateMultipartUpload"
WAYS = [
    # A fleet's instances come from templates and weights, so nothing about them is known.
    *_all(
        "ec2:CreateFleet ec2:ModifyFleet ec2:RequestSpotFleet ec2:ModifySpotFleetRequest"
        " ec2:RunScheduledInstances autoscaling:CreateAutoScalingGroup autoscaling:UpdateAutoScalingGroup"
        " autoscaling:SetDesiredCapacity autoscaling:LaunchInstances",
        Way("ec2:RunInstances", only=()),
    ),
    (
        "ec2:RequestSpotInstances",
        Way(
            "ec2:RunInstances",
            each="LaunchSpecification",
            renamed={"MinCount": "InstanceCount", "MaxCount": "InstanceCount"},
        ),
    ),
    ("s3:CopyObject", Way("s3:PutObject")),
    ("s3:CreateMultipartUpload", Way("s3:PutObject", "start")),
    ("s3:UploadPart", Way("s3:PutObject", "part", only=("Bucket", "Key", "ContentLength"))),
    ("s3:UploadPartCopy", Way("s3:PutObject", "part", only=("Bucket", "Key"))),
    ("s3:CompleteMultipartUpload", Way("s3:PutObject", "end", only=("Bucket", "Key"))),
    ("s3:UploadPartCopy", Way("s3:CopyObject", only=("Bucket", "Key", "CopySource"))),
    ("s3:UploadPartCopy", Way("s3:UploadPart")),
    *_all("s3:SelectObjectContent s3:GetObjectTorrent", Way("s3:GetObject")),
    *_all(UPLOADS, Way("s3:PutObjectAcl", given=GRANTS)),
    *_all(UPLOADS, Way("s3:PutObjectTagging", only=("Bucket", "Key"), given=("Tagging",))),
    ("s3:CreateBucket", Way("s3:PutBucketAcl", given=GRANTS)),
    *_each_other("s3:ListObjects", "s3:ListObjectsV2"),
    *[("s3:ListObjectVersions", Way(name)) for name in ("s3:ListObjects", "s3:ListObjectsV2")],
    *_all("autoscaling:TerminateInstanceInAutoScalingGroup", Way("ec2:TerminateInstances", only=())),
    *_all(
        "ec2:DeleteFleets ec2:CancelSpotFleetRequests",
        Way("ec2:TerminateInstances", only=(), given=("TerminateInstances",)),
    ),
    (
        "autoscaling:DeleteAutoScalingGroup",
        Way("ec2:TerminateInstances", only=(), given=("ForceDelete",)),
    ),
    ("ec2:CreateSnapshots", Way("ec2:CreateSnapshot")),
    *[
        ("ec2:ModifySecurityGroupRules", Way(f"ec2:AuthorizeSecurityGroup{way}", only=("GroupId",)))
        for way in ("Ingress", "Egress")
    ],
    *_all(
        "rds:CreateDBInstanceReadReplica rds:RestoreDBInstanceFromDBSnapshot rds:RestoreDBInstanceFromS3"
        " rds:RestoreDBInstanceToPointInTime",
        Way("rds:CreateDBInstance"),
    ),
    *_all(
        "rds:RestoreDBClusterFromSnapshot rds:RestoreDBClusterFromS3 rds:RestoreDBClusterToPointInTime",
        Way("rds:CreateDBCluster"),
    ),
    ("sqs:PurgeQueue", Way("sqs:DeleteMessage")),
    *_each_other("lambda:Invoke", "lambda:InvokeAsync", "lambda:InvokeWithResponseStream"),
    *_each_other(
        *(
            f"bedrock-runtime:{name}"
            for name in ("InvokeModel", "InvokeModelWithResponseStream", "Converse", "ConverseStream")
        )
    ),
    ("bedrock-runtime:StartAsyncInvoke", Way("bedrock-runtime:InvokeModel")),
    *_each_other("stepfunctions:StartExecution", "stepfunctions:StartSyncExecution"),
    *_each_other("ecs:RunTask", "ecs:StartTask"),
    *_each_other("ses:SendEmail", "ses:SendRawEmail", "ses:SendTemplatedEmail", "sesv2:SendEmail"),
    *[
        (bulk, Way(name, each=entries))
        for bulk, entries in (
            ("ses:SendBulkTemplatedEmail", "Destinations"),
            ("sesv2:SendBulkEmail", "BulkEmailEntries"),
        )
        for name in ("ses:SendEmail", "sesv2:SendEmail")
    ],
    *_all("ssm:GetParametersByPath ssm:GetParameterHistory", Way("ssm:GetParameter")),
    (
        "secretsmanager:BatchGetSecretValue",
        Way("secretsmanager:GetSecretValue", each="SecretIdList", renamed={"SecretId": "SecretIdList"}),
    ),
    (
        "secretsmanager:UpdateSecret",
        Way("secretsmanager:PutSecretValue", given=("SecretString", "SecretBinary")),
    ),
    *[
        ("cloudformation:ExecuteChangeSet", Way(f"cloudformation:{name}Stack", only=()))
        for name in ("Create", "Update")
    ],
    *[(call, Way(other)) for other, call in SHARED.items()],
]
# The names of an operation's batch, streaming and newer forms. The first group is the plain one's.
VARIANT = re.compile(r"Batch(\w+?)s?|(\w+)Batch|(\w+)s|(\w+?)(?:V[2-9]|WithResponseStream|Async)")
STATEMENTS = {
    "select": ("GetItem", "Query", "Scan"),
    "insert": ("PutItem",),
    "update": ("UpdateItem",),
    "delete": ("DeleteItem",),
}


@cache
def ways_of(call: str) -> tuple[Way, ...]:
    """Those listed above, and those that the names in the service's model show."""
    found = {way.operation: way for name, way in WAYS if name == call}
    service, _, name = call.partition(":")
    model, variant = model_of(service), VARIANT.fullmatch(name)
    if variant and service != "dynamodb" and (use := model.operations.get(name)) and use.input:
        required = model.shapes[use.input.shape].required
        lists = [
            field for field, shape in model.parameters(name).items() if shape.member and field in required
        ]
        stem = variant[variant.lastindex or 0]
        batch = lists[0] if len(lists) == 1 and not variant[4] else ""
        # A plural with no list to work through, such as GetRestApis, is a listing.
        for plain in {stem, name.removeprefix("Batch")} - {name} if batch or not variant[3] else ():
            if plain in model.operations:
                wanted = model.parameters(plain)
                each = "" if batch in wanted else batch
                renamed = {each[:-1]: each} if each[:-1] in wanted else {}
                found.setdefault(f"{service}:{plain}", Way(f"{service}:{plain}", each=each, renamed=renamed))
    return tuple(way for _, way in sorted(found.items()) if _exists(way.operation))


def equivalents_of(action: Action) -> list[Restatement]:
    """Raises UnreadableError if the parameters cannot be read."""
    call = action.name.removeprefix("aws:")
    ways, special = ways_of(call), SPECIAL.get(call)
    if not (ways or special):
        return []
    params = Attributes(action, (), WorkLimit()).root("params")
    found = [
        *(special(params) if special else ()),
        *(one for way in ways for one in _by_way(call, way, params)),
    ]
    others = {key: value for key, value in action.attributes.items() if not key.startswith("params")}
    effects = []
    for name, given, known, role, item in found:
        unknown = frozenset(one.lower() for one in _parameters(name).keys() - known)
        other = Action(f"aws:{name}", action.resource, others | {"params": given})
        effects.append(Restatement(other, item, unknown, role))
    return effects


# The operation, its parameters, the names of those that are known, the role and the item.
Restated = tuple[str, dict[str, Any], set[str], Role, int]


def _exists(call: str) -> bool:
    service, _, name = call.partition(":")
    return name in model_of(service).operations


@cache
def _parameters(call: str) -> dict[str, Shape]:
    service, _, name = call.partition(":")
    return model_of(service).parameters(name)


def _by_way(call: str, way: Way, params: Mapping[str, Any]) -> Iterator[Restated]:
    if way.given and all(params.get(name, False) is False for name in way.given):
        return
    own, wanted = _parameters(call), _parameters(way.operation)
    if call == "ec2:RequestSpotInstances":
        params = {"InstanceCount": 1, **params}
    inner = params.get(way.each)
    names = set(own)
    if way.each in own:
        names |= model_of(call.partition(":")[0]).fields(own[way.each]).keys()
    sources = {name: way.renamed.get(name, name) for name in wanted if way.only is None or name in way.only}
    known = {name for name, source in sources.items() if source in names}
    if call == "s3:CopyObject":  # these come from the source, unless the call replaces them
        known -= {"Metadata", "Tagging", "ContentType"} - params.keys()
    if not inner:  # such as secrets that a filter chooses
        known -= {name for name in known if sources[name] == way.each}
    for index, item in enumerate(inner if isinstance(inner, list) and inner else [inner]):
        merged = {**params, **(item if isinstance(item, Mapping) else {way.each: item})}
        given = {name: merged[sources[name]] for name in known if merged.get(sources[name]) is not None}
        # The call's other parameters stay, for a rule whose wildcard covers both operations.
        rest = {name: value for name, value in params.items() if name not in wanted}
        yield way.operation, rest | given, known, way.role, index


def _launch_template(params: Mapping[str, Any]) -> Iterator[Restated]:
    """A template can set whatever the call leaves out."""
    if "LaunchTemplate" in params:
        yield "ec2:RunInstances", dict(params), set(params), "whole", 0


def _instance_type(params: Mapping[str, Any]) -> Iterator[Restated]:
    kind = params.get("InstanceType", {}).get("Value")
    if str(params.get("Attribute")).lower() == "instancetype":
        kind = [value for value in (kind, params.get("Value")) if value]
    if kind:
        yield "ec2:RunInstances", {**params, "InstanceType": kind}, {"InstanceType"}, "change", 0


def _items(calls: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[Restated]:
    for index, (verb, params) in enumerate(calls):
        name = f"dynamodb:{verb.removesuffix('Request')}Item"
        yield name, params, set(_parameters(name)), "whole", index


def _batch_write(params: Mapping[str, Any]) -> Iterator[Restated]:
    return _items(
        (verb, {"TableName": table, **inner})
        for table, requests in params.get("RequestItems", {}).items()
        for request in requests
        for verb, inner in request.items()
    )


def _batch_get(params: Mapping[str, Any]) -> Iterator[Restated]:
    return _items(
        ("Get", {**request, "TableName": table, "Key": key})
        for table, request in params.get("RequestItems", {}).items()
        for key in request.get("Keys", ())
    )


def _transaction(params: Mapping[str, Any]) -> Iterator[Restated]:
    pairs = (pair for item in params.get("TransactItems", ()) for pair in item.items())
    return _items(pair for pair in pairs if pair[0] != "ConditionCheck")


def _partiql(params: Mapping[str, Any]) -> Iterator[Restated]:
    """Only the first word is read, so the table is not known."""
    every = [name for names in STATEMENTS.values() for name in names]
    for index, one in enumerate(params.get("Statements") or params.get("TransactStatements") or [params]):
        word = re.match(r"\s*([A-Za-z]+)", one.get("Statement", ""))
        for name in STATEMENTS.get(word[1].lower() if word else "", every):
            yield f"dynamodb:{name}", {}, set(), "whole", index


SPECIAL = {
    "ec2:RunInstances": _launch_template,
    "ec2:ModifyInstanceAttribute": _instance_type,
    "dynamodb:BatchWriteItem": _batch_write,
    "dynamodb:BatchGetItem": _batch_get,
    "dynamodb:TransactWriteItems": _transaction,
    "dynamodb:TransactGetItems": _transaction,
    "dynamodb:ExecuteStatement": _partiql,
    "dynamodb:BatchExecuteStatement": _partiql,
    "dynamodb:ExecuteTransaction": _partiql,
}
