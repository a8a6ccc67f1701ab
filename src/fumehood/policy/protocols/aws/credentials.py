"""The calls to AWS whose answer works without the gateway: keys, tokens, passwords and signed links."""

import re
from functools import cache

from fumehood.model import Action
from fumehood.policy.conditions import ABSENT, Attributes
from fumehood.policy.patterns import UnreadableError, WorkLimit
from fumehood.policy.protocols.aws.models import Model, Shape, model_of

# A field of the answer, at any depth, whatever its type.
KEY_FIELD = re.compile(r".*secret_?(access_?)?key|(aws)?(session|security)_?token", re.IGNORECASE)
# One that holds text.
TEXT_FIELD = re.compile(
    r".*(password|passphrase|privatekey(base64|plaintext)?|(api|stream|preshared|auth|mac)key)"
    r"|.*(client|shared|webhook|credential)secret|secret(string|binary|value|code|token|toauthenticate.*)?"
    r"|.*(access|refresh|auth|authorization|bearer|identity|jwt|signed|join|participant|connection)token"
    r"|(id|cli|web|hec|grafana|issued)token|tokenvalue|passworddata|(activation|auth|authorization)code"
    r"|.*(signed.*|embed|authorized|signin|streaming(session)?|upload)url|basicauthcredentials",
    re.IGNORECASE,
)
# One that the model also marks as sensitive. Unmarked, these are page markers, plain links and the like.
SENSITIVE_FIELD = re.compile(
    r".*(token|credentials?|keymaterial|plaintext|seed|secret)|keyvalue|(app|nwk)s?key", re.IGNORECASE
)
# The models do not show these: the field has a plain name, or the caller supplies the credential.
BY_NAME = re.compile(
    r"sts:(AssumeR.*|Get.*Token)|s3:CreateSession|(ecr|ecr-public|codeartifact):GetAuthorizationToken"
    r"|iam:(CreateAccessKey|(Create|Update)LoginProfile|(Create|Reset)ServiceSpecificCredential)"
    r"|redshift(-serverless)?:Get(Cluster)?Credentials.*"
    r"|sagemaker:CreatePresigned.*Url|iot:CreateKeysAndCertificate|lightsail:GetInstanceAccessDetails"
    r"|cognito-idp:Admin(InitiateAuth|RespondToAuthChallenge|SetUserPassword)"
    r"|iam:Upload(SSHPublicKey|SigningCertificate)|ec2-instance-connect:Send.*|transfer:ImportSshPublicKey"
    r"|.*:(Create|Get|Rotate|Refresh)(?!ChangeToken)\w*(Token|ApiKey|Credentials|(Presigned|Login)\w*Url)"
    r"|appsync:(List|Update)ApiKeys?|location:(Create|Describe)Key|apigateway:(Create|Get)UsagePlanKeys?"
    r"|cognito-identity:GetOpenIdToken.*|iot:CreateCertificateFromCsr"
    r"|workmail:AssumeImpersonationRole|managedblockchain:(Create|Get)Accessor|evs:GetDepotUrl"
)
# These return a stored secret only when this parameter is true.
ON_REQUEST = {
    **dict.fromkeys(
        ("ssm:GetParameter", "ssm:GetParameters", "ssm:GetParametersByPath", "ssm:GetParameterHistory"),
        "WithDecryption",
    ),
    "apigateway:GetApiKey": "includeValue",
    "apigateway:GetApiKeys": "includeValues",
}
# Fields that only look like credentials, as service:shape.field.
HARMLESS = re.compile(
    r".*\.(.*(next|page|pagination|continuation|client|request|idempotency|sync(session)?).?token)"
    r"|(rds|redshift|lightsail):\w*Pending\w*\.MasterUserPassword|elbv2:.*\.ClientSecret"  # never sent back
    r"|appmesh:.*\.privateKey|stepfunctions:.*\.taskToken"  # a file's path; no use without AWS keys
    r"|kms:GenerateRandomResponse\..*|secretsmanager:.*\.RandomPassword",
    re.IGNORECASE,
)


def returns_credentials(action: Action) -> bool:
    name = action.name.removeprefix("aws:")
    if flag := ON_REQUEST.get(name):
        try:
            values = Attributes(action, (), WorkLimit()).values(f"params.{flag}")
        except UnreadableError:
            return True
        return any(value is not ABSENT and value is not False for value in values)
    service, _, operation = name.partition(":")
    return operation in credential_operations(service)


@cache
def credential_operations(service: str) -> frozenset[str]:
    model = model_of(service)
    secret = _secret_shapes(service, model)
    return frozenset(
        name
        for name, operation in model.operations.items()
        if BY_NAME.fullmatch(f"{service}:{name}") or (operation.output and operation.output.shape in secret)
    )


def _secret_shapes(service: str, model: Model) -> set[str]:
    """Those that hold a credential, at any depth."""
    holders: dict[str, list[str]] = {}
    waiting, found = [], set()
    for name, shape in model.shapes.items():
        for use in shape.uses():
            holders.setdefault(use.shape, []).append(name)
        holder = f"{service}:{name}"
        if any(_is_secret(holder, field, model.shapes[use.shape]) for field, use in shape.members.items()):
            waiting.append(name)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += holders.get(name, [])
    return found


def _is_secret(holder: str, field: str, shape: Shape) -> bool:
    if not re.search("key|token|secret|pass|url|code|cred|plain|seed", field.lower()):  # most, and quickly
        return False
    if KEY_FIELD.fullmatch(field):
        return True
    if shape.type not in ("string", "blob") or shape.enum or HARMLESS.fullmatch(f"{holder}.{field}"):
        return False
    return bool(TEXT_FIELD.fullmatch(field) or (shape.sensitive and SENSITIVE_FIELD.fullmatch(field)))
