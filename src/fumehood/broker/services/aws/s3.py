"""The actions of a request to S3. A key is literal text: dots and doubled slashes mean nothing in it."""

import re
from typing import Any

from fumehood.model import Action
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.head import Head, decoded

BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]", re.ASCII)  # older buckets have capitals
# Servers differ on what a plus or a semicolon means here.
SOURCE = re.compile(r"/?([\w%/.~!*'()=,:@$&-]+)(?:\?versionId=([\w.%-]+))?", re.ASCII)
LISTINGS = ("ListObjects", "ListObjectsV2", "ListObjectVersions", "ListMultipartUploads")
MAX_DELETED = 1000  # S3's own limit


def actions(place: str, operation: str, params: dict[str, Any], head: Head) -> list[Action]:
    """`place` is service/region. The bucket and key are from the head that will be signed."""

    def action(operation: str, bucket: str, key: str | None, params: dict[str, Any]) -> Action:
        if not BUCKET.fullmatch(bucket):
            raise Unreadable("it names an access point, or no valid bucket")
        resource = f"{place}/{bucket}" if key is None else f"{place}/{bucket}/{key}"
        return Action("aws:s3:" + operation, resource, {"params": params})

    bucket, key = head.segments[0], "/".join(head.segments[1:])
    if head.segments == [""]:
        return [Action("aws:s3:" + operation, place, {"params": params})]
    if operation == "RenameObject":
        raise Unreadable("it renames an object; copy and delete it instead")
    if operation in LISTINGS:
        # The prefix `reports` lists `reports-old/` too, so it must not pass for the folder in `reports/**`.
        prefix = dict(head.query).get("prefix", "")
        return [action(operation, bucket, prefix + "*" if prefix[-1:] not in ("", "/") else prefix, params)]
    if operation == "DeleteObjects":
        shared = {name: value for name, value in params.items() if name != "Delete"}
        return [action("DeleteObject", bucket, each["Key"], shared | each) for each in deleted(params)]
    found = [action(operation, bucket, key or None, params)]
    if "x-amz-copy-source" in head.headers:
        source = SOURCE.fullmatch(head.headers["x-amz-copy-source"])
        bucket, _, key = decoded(source[1].encode()).partition("/") if source else ("", "", "")
        if not (source and key) or "?versionId=" in key:  # a server may split it after decoding
            raise Unreadable("its copy source is not bucket/key, with reserved characters escaped")
        version = {"VersionId": decoded(source[2].encode())} if source[2] else {}
        found.append(action("GetObject", bucket, key, {"Bucket": bucket, "Key": key} | version))
    return found


def deleted(params: dict[str, Any]) -> list[dict[str, Any]]:
    batch = params.get("Delete")
    objects = batch.get("Objects") if isinstance(batch, dict) else None
    if not isinstance(objects, list) or not 0 < len(objects) <= MAX_DELETED:
        raise Unreadable(f"it does not delete between 1 and {MAX_DELETED} objects")
    for each in objects:
        key = each.get("Key") if isinstance(each, dict) else None
        if not isinstance(key, str) or not key or key != key.strip():  # some XML parsers trim
            raise Unreadable("a key is empty, or starts or ends with a space; delete that one singly")
    return objects
