"""`report`: one HTML page about a sandbox, or the answers to a vendor questionnaire."""

import os
import sys
from argparse import ArgumentParser, Namespace
from typing import Any, BinaryIO

from fumehood.api import staged
from fumehood.api.store import Store
from fumehood.cli.runs import ID_HELP
from fumehood.errors import FumehoodError
from fumehood.evidence import keys, summary
from fumehood.evidence.report.applies import attempts
from fumehood.evidence.report.digest import LogDigest
from fumehood.evidence.report.page import page
from fumehood.evidence.state import cause, has_stage
from fumehood.evidence.verify import LogError, Verification, checked_events, verify, whole_lines
from fumehood.workspace.staging.lineage import successor


def report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ID_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", help="write there, and not to standard output")
    parser.add_argument(
        "--questionnaire", action="store_true", help="answer the usual vendor security questions, in Markdown"
    )


def report(args: Namespace) -> int:
    store = Store()
    path = store.audit_log(args.id)  # once: `last` may come to mean another sandbox meanwhile
    id = os.path.basename(path).removesuffix(".jsonl")
    content = (_answers(store, id) if args.questionnaire else _page(store, id, path)).encode()
    if args.output in (None, "-"):
        sys.stdout.buffer.write(content)
        return 0
    if os.path.realpath(args.output).startswith(os.path.realpath(store.home) + "/"):
        raise FumehoodError(
            f"{args.output} is in the state folder, among the evidence", "choose another path"
        )
    try:
        with open(args.output, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
    except OSError as error:
        raise FumehoodError(f"cannot write {args.output}: {cause(error)}", "give -o another path") from None
    return 0


def _answers(store: Store, id: str) -> str:
    from fumehood.evidence.attestation import statement
    from fumehood.evidence.questionnaire import questionnaire

    return questionnaire(statement(store.home, id))


def _page(store: Store, id: str, path: str) -> str:
    with open(path, "rb") as file:
        status = summary.glance(file).get("status", "damaged")
        verdict = _verdict(store.home, id, file, status == "running")
        log = LogDigest(file, status == "running")
    envelope: dict[str, Any] | FumehoodError
    changes: dict[str, Any] | FumehoodError | None = None
    try:
        envelope = store.attest(id)
    except FumehoodError as error:
        envelope = error
    if status == "running":
        changes = FumehoodError("the sandbox is still running", "make the report again when it has ended")
    elif has_stage(store.home, id) or successor(store.home, id):  # for that, the error says where they went
        try:
            changes = staged.diff(store.home, id, take=lambda patch: None)
        except FumehoodError as error:
            changes = error
    return page(id, status, log, verdict, envelope, changes, attempts(store.list(), id))


def _verdict(state: str, id: str, file: BinaryIO, running: bool) -> Verification:
    """Of a running log whose chain is whole so far, it is neither valid nor has a reason."""
    try:
        file.seek(0)
        if running:
            for _ in checked_events(whole_lines(file), keys.public_key(state)):
                pass
            return Verification(False)
        verdict = verify(file, keys.public_key(state))
    except LogError as error:
        return Verification(False, error.line, error.reason)
    except FumehoodError as error:
        return Verification(False, reason=error.message)
    if verdict.valid and verdict.sandbox_id != id:
        return Verification(False, 1, f"it is the log of {verdict.sandbox_id}")
    return verdict
