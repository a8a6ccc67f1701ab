"""The routes that take, use and delete snapshots."""

import asyncio

from fumehood.apps.service import shapes
from fumehood.apps.service.operation import ApiCall


async def take_snapshot(call: ApiCall) -> shapes.Snapshot:
    """Saves a live sandbox's own files. It outlasts the sandbox, and a restart of the server."""
    live, box = call.live, call.live.box(call.id)
    live.require_open()
    with live.transfers.held(), box.in_use() as sandbox:
        keep = call.body.keep
        return await asyncio.to_thread(live.snapshots.take, sandbox, box.narrowed, box.image_layers, keep)


async def restore_snapshot(call: ApiCall) -> None:
    """Ends a sandbox's processes, and puts a snapshot's files in it. Its budgets and taint stay."""
    live, box, asked = call.live, call.live.box(call.id), call.body
    with live.transfers.held(), box.in_use() as sandbox:
        await asyncio.to_thread(live.snapshots.restore, sandbox, box.narrowed, asked.snapshot, asked.share)


async def fork_sandbox(call: ApiCall) -> shapes.Sandbox:
    """Starts a sandbox with a live one's files, taint and rights. The two share their budgets."""
    return call.live.describe(await call.live.fork(call.live.box(call.id), call.body))


async def list_snapshots(call: ApiCall) -> shapes.Snapshots:
    """This server's snapshots, the oldest first."""
    return shapes.Snapshots(await asyncio.to_thread(call.live.snapshots.listed))


async def get_snapshot(call: ApiCall) -> shapes.Snapshot:
    """One of this server's snapshots."""
    return await asyncio.to_thread(call.live.snapshots.describe, call.id)


async def delete_snapshot(call: ApiCall) -> None:
    """Removes a snapshot. The sandboxes and snapshots that came from it are not affected."""
    with call.live.transfers.held():
        await asyncio.to_thread(call.live.snapshots.remove, call.id)
