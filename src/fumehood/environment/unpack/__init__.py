"""Unpacks an image's layers into one flat folder, in a confined process.

client   the owner's end: starts the process, reads its confinement back, and feeds it
worker   the process, and what confines it
calls    the messages between them, and the limits
stream   decompression, and the diff ID
archive  the tar format
tree     applies entries and whiteouts beneath the root
"""

from fumehood.environment.unpack.calls import Limits
from fumehood.environment.unpack.client import Blob, unpack

__all__ = ["Blob", "Limits", "unpack"]
