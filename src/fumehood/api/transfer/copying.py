"""Uploads and downloads of files and folders, a piece at a time."""

import itertools
import os
from collections.abc import Iterable
from contextlib import closing

from fumehood.api.file_records import Transfer
from fumehood.api.handle import Handle
from fumehood.api.parameters import Path
from fumehood.api.transfer import host
from fumehood.api.transfer.call import calling
from fumehood.api.transfer.tally import Tally
from fumehood.ipc.trees.entries import END, FOLDER, GUARDED, MAX_SKIPPED, REFUSALS, BrokenStream, Entry
from fumehood.ipc.trees.unpack import Unpacker
from fumehood.model import plain

HOST_MODE = 0o755  # the most that a downloaded file gets: no set-ID bit, and only its owner may write
MAX_WARNINGS = 20


def upload(
    handle: Handle,
    source: Path,
    target: Path,
    *,
    partial: bool,
    secrets: bool,
    max_size: int,
    max_entries: int,
    follow: bool = True,
) -> Transfer:
    tally = Tally(source, max_size, max_entries)
    with host.host_errors(source):
        top = host.locate(handle, source, follow=follow)
        with closing(host.read_tree(handle, top, secrets=secrets)) as tree:
            entries = tally.bounded(tree)
            first = next(entries)  # so that nothing is made inside for a source that is not there
            send_tree(handle, itertools.chain([first], entries), target, tally)
    return tally.result(partial)


def send_tree(handle: Handle, entries: Iterable[Entry], target: Path, tally: Tally) -> None:
    with calling(handle, "upload", target) as call:
        for entry in entries:
            if entry.code:
                tally.skip(entry)
            else:
                call.send(entry)
        call.send(Entry(END))
        named = 0
        while skipped := call.receive():
            if (named := named + 1) > MAX_SKIPPED or not skipped.code:
                raise BrokenStream("an entry was not asked for")
            tally.skip(skipped)
            tally.is_denied |= skipped.code in REFUSALS
        tally.size, (tally.entries, skipped_count) = call.end.size, call.end.identity
        tally.skipped_count += max(skipped_count - named, 0)


def download(
    handle: Handle,
    source: Path,
    target: Path,
    *,
    partial: bool,
    max_size: int,
    max_entries: int,
    follow: bool = True,
) -> Transfer:
    tally = Tally(source, max_size, max_entries)
    with host.host_errors(target):
        top = host.locate(handle, target, follow=False)
        unpacker = Unpacker(os.fsencode(top), HOST_MODE, host.guarded_paths(handle))
        with calling(handle, "download", source, follow=follow) as call:
            for entry in unpacker.unpack(tally.received(call.tree())):
                tally.add(entry)
                tally.is_denied |= entry.code == GUARDED
                is_news = not entry.code and entry.kind != FOLDER and len(tally.warnings) < MAX_WARNINGS
                if is_news and host.is_run_by_host(top, entry):
                    path = os.path.join(os.fsdecode(target), os.fsdecode(entry.path)).rstrip("/")
                    tally.warnings.append(f"{plain(path)} is a file that the host runs: read it first")
    return tally.result(partial)
