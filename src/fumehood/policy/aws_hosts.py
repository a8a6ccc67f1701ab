"""AWS's own endpoint names, from botocore's data. Many other names under amazonaws.com are customers'."""

import os
import re
import zlib
from functools import cache
from importlib.util import find_spec
from typing import Any

import msgspec

from fumehood.errors import UnsupportedError

BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
CUSTOMERS = ("execute-api",)  # it has a model, but what answers there is a customer's code
START = 8192  # of a model, in which its metadata lies


class Place(msgspec.Struct, frozen=True):
    prefix: str  # a model's endpointPrefix
    region: str  # that requests to it are signed for
    bucket: str = ""


def read_data(path: str, most: int = 0) -> bytes:
    if not path.endswith(".gz") and not os.path.exists(path):
        path += ".gz"
    with open(path, "rb") as file:
        data = file.read(most or -1)
    return zlib.decompressobj(31).decompress(data, most) if path.endswith(".gz") else data


def data_folder() -> str:
    spec = find_spec("botocore")
    if not (spec and spec.origin):
        remedy = "install it with: pip install 'fumehood[aws]'"
        raise UnsupportedError("an aws service needs botocore, which is not installed", remedy)
    return os.path.join(os.path.dirname(spec.origin), "data")


@cache
def services() -> dict[str, tuple[str, dict[str, Any]]]:
    """By boto3's name: the newest model's file, and its metadata. Reading them whole would take seconds."""
    import json

    found = {}
    for entry in os.scandir(data_folder()):
        if entry.is_dir():
            path = os.path.join(entry.path, max(os.listdir(entry.path)), "service-2.json")
            try:
                start = read_data(path, START).decode(errors="replace").partition('"metadata"')[2]
                found[entry.name] = path, json.JSONDecoder().raw_decode(start.lstrip(": \n"))[0]
            except ValueError:
                found[entry.name] = path, json.loads(read_data(path))["metadata"]
            except FileNotFoundError:
                continue
    return found


@cache
def places() -> dict[str, Place]:
    prefixes = {metadata["endpointPrefix"] for _, metadata in services().values()}.difference(CUSTOMERS)
    partitions = msgspec.json.decode(read_data(os.path.join(data_folder(), "endpoints.json")))["partitions"]
    found = {}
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
                    found[name.format(service=prefix, region=region, dnsSuffix=suffix)] = place
    found.pop("", None)
    return found


def place_of(host: str) -> Place | None:
    if place := places().get(host):
        return place
    if named := re.fullmatch(rf"({BUCKET})\.(s3[.-].*)", host):
        place = places().get(named[2])
        if place and place.prefix == "s3":
            return Place("s3", place.region, named[1])
    return None
