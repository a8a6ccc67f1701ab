"""AWS's own endpoint names, from botocore's data. Many other names under amazonaws.com are customers'."""

import json
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from fumehood.policy.protocols.aws import models

BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
CUSTOMERS = ("execute-api",)  # it has a model, but what answers there is a customer's code
REGION = re.compile(r"(?<![a-z])(eusc-[a-z]{2}|us-gov|[a-z]{2})-[a-z]+-[0-9]+")
ACCOUNT = re.compile(r"([0-9]{12})\.(.*)")
START = 8192  # of a model, in which its metadata lies


class Place(msgspec.Struct, frozen=True):
    prefix: str  # a model's endpointPrefix
    region: str  # that requests to it are signed for
    bucket: str = ""
    account: str = ""


@cache
def services() -> dict[str, tuple[str, dict[str, Any]]]:
    """By boto3's name: the newest model's file, and its metadata. Reading them whole would take seconds."""
    found = {}
    for name in models.list_folders():
        if not (path := models.model_path(name)):
            continue
        try:
            start = models.read_data(path, START).decode(errors="replace").partition('"metadata"')[2]
            found[name] = path, json.JSONDecoder().raw_decode(start.lstrip(": \n"))[0]
        except ValueError:
            found[name] = path, json.loads(models.read_data(path))["metadata"]
        except FileNotFoundError:
            continue
    return found


@cache
def _listed() -> dict[str, set[Place]]:
    """By host, from endpoints.json. Services can share one: bedrock lists the hosts of bedrock-runtime."""
    prefixes = {metadata["endpointPrefix"] for _, metadata in services().values()}.difference(CUSTOMERS)
    partitions = msgspec.json.decode(models.read_data("endpoints.json"))["partitions"]
    found: dict[str, set[Place]] = {}
    for partition in partitions:
        suffix = partition["dnsSuffix"]
        for prefix in prefixes:
            # Newer services are not listed, and have the usual name in each region.
            service = partition["services"].get(prefix) or {}
            regions = partition["regions"] if service.get("isRegionalized", True) else ()
            usual: dict[str, Any] = {region: {} for region in regions}
            for region, own in (usual | service.get("endpoints", {})).items():
                endpoint = partition["defaults"] | service.get("defaults", {}) | own
                place = Place(prefix, endpoint.get("credentialScope", {}).get("region", region))
                for variant in (endpoint, *own.get("variants", ())):
                    name = variant.get("hostname", "")
                    host = name.format(service=prefix, region=region, dnsSuffix=suffix)
                    found.setdefault(host, set()).add(place)
    found.pop("", None)
    return found


@cache
def _partitions() -> dict[str, dict[str, Any]]:
    """By region: the values that a rule set's templates use."""
    partitions = msgspec.json.decode(models.read_data("partitions.json"))["partitions"]
    return {region: partition["outputs"] for partition in partitions for region in partition["regions"]}


class _Rule(msgspec.Struct, gc=False):
    rules: "tuple[_Rule, ...]" = ()
    endpoint: dict[str, Any] = {}

    def endpoints(self) -> Iterator[tuple[str, str]]:
        """Each URL, and the region that it is signed for, as templates."""
        if isinstance(url := self.endpoint.get("url"), str):
            schemes = self.endpoint.get("properties", {}).get("authSchemes", ())
            yield url, next((one["signingRegion"] for one in schemes if "signingRegion" in one), "{Region}")
        for rule in self.rules:
            yield from rule.endpoints()


@cache
def _templates() -> dict[str, set[Place]]:
    """By host, from each service's endpoint rule set. {Region} and {AccountId} are left to be filled in."""
    found: dict[str, set[Place]] = {}
    partitions = {outputs["name"]: outputs for outputs in _partitions().values()}.values()
    for name, (path, metadata) in services().items():
        if name == "s3" or metadata["endpointPrefix"] in CUSTOMERS:  # S3's other hosts name access points
            continue
        try:
            data = models.read_data(os.path.join(os.path.dirname(path), "endpoint-rule-set-1.json"))
        except FileNotFoundError:
            continue
        for url, region in set(msgspec.json.decode(data, type=_Rule).endpoints()):
            url = re.sub(r"\{[\w#]*[aA]ccountId\}", "{AccountId}", url.removeprefix("https://"))
            url, region = (re.sub(r"\{\w+#", "{", text) for text in (url, region))
            for outputs in partitions:
                for kind in ("control", "data") if "{OperationType}" in url else ("",):
                    values = outputs | {"OperationType": kind}
                    host, signed = _filled(url, values).partition("/")[0], _filled(region, values)
                    if signed == "{Region}" and (named := REGION.search(host)):
                        signed = named[0]
                    found.setdefault(host, set()).add(Place(metadata["endpointPrefix"], signed))
    return found


def _filled(template: str, values: dict[str, Any]) -> str:
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)


@cache
def _host_prefixes(prefix: str) -> frozenset[str]:
    """What some operations put before their service's host, such as `data-`."""
    paths = [path for path, metadata in services().values() if metadata["endpointPrefix"] == prefix]
    pattern = re.compile(rb'"hostPrefix" *: *"([a-z0-9.-]+)"')
    return frozenset(found.decode() for path in paths for found in pattern.findall(models.read_data(path)))


def preload() -> None:
    """Fills the caches before a broker gives up its files. It blocks."""
    _listed()
    _templates()


def listed_places(host: str) -> frozenset[Place]:
    if host in _listed():
        return frozenset(_listed()[host])
    named = re.fullmatch(rf"({BUCKET})\.(s3[.-].*)", host)
    places = _listed().get(named[2], ()) if named else ()
    return frozenset(replace(place, bucket=named[1]) for place in places if named and place.prefix == "s3")


def _by_rule_sets(host: str) -> set[Place]:
    account = ""
    if named := ACCOUNT.fullmatch(host):
        account, host = named[1], "{AccountId}." + named[2]
    # With no region in the host, the client would be free to choose the one that rules see.
    found = {place for place in _templates().get(host, ()) if place.region != "{Region}"}
    for region in (one[0] for one in REGION.finditer(host) if one[0] in _partitions()):
        for place in _templates().get(host.replace(region, "{Region}"), ()):
            found.add(replace(place, region=place.region.replace("{Region}", region)))
    return {replace(place, account=account) for place in found}


@lru_cache(maxsize=1024)
def places_of(host: str) -> frozenset[Place]:
    """Empty unless the host is AWS's own."""
    found = listed_places(host)
    if any(place.bucket for place in found) or "{" in host:
        return found
    found |= _by_rule_sets(host)
    for end in re.finditer(r"[.-]", host[:40]):
        start, rest = host[: end.end()], host[end.end() :]
        places = {*_listed().get(rest, ()), *_by_rule_sets(rest)}
        found |= {place for place in places if start in _host_prefixes(place.prefix)}
    return found
