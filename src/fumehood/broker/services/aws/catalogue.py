"""What the broker knows of AWS's services. The supervisor reads botocore's files for it."""

from functools import cache

import msgspec

from fumehood.policy.protocols.aws import hosts, models
from fumehood.policy.protocols.aws.credentials import credential_operations
from fumehood.policy.protocols.aws.names import ALIASES, LEFT_OUT, SHARED
from fumehood.protocols.aws.model import Metadata, Model


class Api(msgspec.Struct):
    packed: bytes  # the model, for the front
    operations: frozenset[str]
    uploads: frozenset[str]  # those whose body is no parameter


@cache
def by_signing_name() -> dict[str, dict[str, Metadata]]:
    found: dict[str, dict[str, Metadata]] = {}
    for name, (_, fields) in sorted(hosts.services().items()):
        if name not in ALIASES:
            metadata = msgspec.convert(fields, Metadata)
            found.setdefault(metadata.signing_name or metadata.endpoint_prefix, {})[name] = metadata
    return found


def services_for(signing_name: str, region: str, places: frozenset[hosts.Place]) -> list[str]:
    """Those that a request could be for. With no places it goes to the policy's `url`, which serves all."""
    known = by_signing_name().get(signing_name, {})
    if not places:
        return list(known)
    # All that the host serves, in any region: leaving one out could pass its request off as another's.
    prefixes = {place.prefix for place in places}
    found = [name for name, metadata in known.items() if metadata.endpoint_prefix in prefixes]
    return found if any(place.region == region for place in places) else []


def load(name: str) -> Api:
    """It blocks."""
    model = msgspec.json.decode(models.read_data(hosts.services()[name][0]), type=Model)
    model.operations = {
        key: op
        for key, op in model.operations.items()
        if not (LEFT_OUT.fullmatch(call := f"{name}:{key}") or call in SHARED)
    }
    credential_operations(name)  # now, so that no decision waits for it
    uploads = set()
    for key in model.operations:
        shape = model.input_of(key)
        if shape.payload and model.shapes[shape.members[shape.payload].shape].type == "blob":
            uploads.add(key)
    return Api(msgspec.msgpack.encode(model), frozenset(model.operations), frozenset(uploads))
