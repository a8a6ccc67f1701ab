"""What happened, as tables: denials, approvals, budgets, staged changes and the timeline."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.evidence.report.digest import MAX_ROWS, Digest, Step
from fumehood.evidence.report.markup import Html, badge, code, counted, facts, join, note, section, table, tag
from fumehood.policy.units import format_duration

TONES = {"approved": "good", "asked": "warn", "added": "good", "modified": "warn"}


def _unlisted(number: int, noun: str, command: str = "audit", has: str = "has") -> Html:
    if not number:
        return Html()
    words = f"Left out: {counted(number, f'more {noun}')}. "
    return tag("p", words, code(f"fumehood {command}"), f" {has} them all.", kind="gap")


def _times(count: int) -> Html:
    return tag("span", f"\N{MULTIPLICATION SIGN}{count:,}", kind="times") if count > 1 else Html()


def _call(action: str, *resources: str) -> Html:
    listed = tag("span", *map(code, resources), kind="subjects")
    return tag("span", tag("code", action, kind="action") if action else "", listed, kind="call")


def _remedy(remedy: str) -> Html:
    """A rule to paste keeps its lines. Any other line break may be the workload's, and is shown as one."""
    lead, found, rule = remedy.partition("\n")
    if not found or lead != "add this to the policy:":
        return join(remedy)
    return join(lead, tag("div", *map(code, rule.split("\n")), kind="rule"))


def denials(log: Digest) -> Html:
    rows = [
        (
            join(_call(action, resource), _times(count)),
            join(reason, note(why, rule and f", rule {rule}")),
            _remedy(remedy),
        )
        for (action, resource, rule, why, reason, remedy), count in log.denials.items()
    ]
    if not rows:
        return Html()
    listed = table(("Call", "Why", "Remedy"), rows, "calls")
    return section("Denials", listed, _unlisted(log.unlisted["denials"], "denial", has="lists or counts"))


def approvals(log: Digest, running: bool) -> Html:
    rows = []
    for row in log.approvals.values():
        word = {"asked": "waiting" if running else "unanswered"}.get(row["status"], row["status"])
        covers = note(f"one answer for {row['actions']} actions") if row["actions"] not in ("", "1") else ""
        answer = join(badge(word, TONES.get(row["status"], "bad")), row["by"] and f" by {row['by']}")
        rows.append((join(_call(row["action"], row["resource"]), covers), answer, row["reason"]))
    if not rows:
        return Html()
    listed = table(("Call", "Answer", "Reason given"), rows, "calls")
    return section("Approvals", listed, _unlisted(log.unlisted["approvals"], "question"))


def budgets(log: Digest) -> Html:
    rows = []
    for name, row in log.budgets.items():
        bar, scope = Html(), row["scope"]
        with suppress(ValueError, ArithmeticError):
            share = float(row["spent"]) / float(row["max"])
            bar = Html(f'<progress max="100" value="{min(100, max(0, round(share * 100)))}"></progress>')
        with suppress(ValueError, ArithmeticError):
            scope += f", in any {format_duration(float(row['window']))}"
        rows.append(
            (
                join(code(name), " ", tag("span", scope, kind="note")),
                join(bar, f"{row['spent']} of {row['max']}"),
            )
        )
    if not rows:
        return Html()
    return section("Budgets", table(("Budget", "Spent"), rows), _unlisted(log.unlisted["budgets"], "total"))


def staged(log: Digest, changes: Mapping[str, Any] | FumehoodError | None) -> Html:
    title = "Staged changes"
    if log.apply:
        about = [("Run", "staged"), ("Paths", "changes"), ("Hash", "hash")]
        return section(title, facts((name, code(log.apply.get(key))) for name, key in about))
    if log.start.get("mode") != "staged":
        return Html()
    if isinstance(changes, FumehoodError):
        return section(title, tag("p", "Not listed: ", changes.message), note(changes.remedy))
    if changes is None:
        if number := log.seal.get("staged"):
            return section(title, note(f"Paths staged: {number}. They have since been applied or discarded."))
        return section(title, note("None are kept."))
    rows = []
    for row in sorted(changes["changes"], key=lambda row: not row["git_control"])[:MAX_ROWS]:
        remarks = (
            row["git_control"] and "git runs code by this file",
            row["host_changed"] and "the host's has changed since",
            row["note"],
        )
        path = join(code(row["path"]), note("; ".join(filter(None, remarks))))
        rows.append((badge(row["status"], TONES.get(row["status"], "bad")), path))
    return section(
        title,
        table(("Change", "Path"), rows, "changes"),
        _unlisted(len(changes["changes"]) - len(rows), "path", "diff"),
        note("Not applied yet. Read them: ", code(f"fumehood diff {changes['id']}")),
    )


def timeline(log: Digest) -> Html:
    day = str(log.start.get("time"))[:10]

    def row(step: Step) -> tuple[object, ...]:
        when = join("" if step.time[:10] == day else note(step.time[:10]), step.time[11:23])
        what = join(_call(step.action, *step.subjects), note("and other resources") if step.others else "")
        why = tag("span", step.detail, kind="note")
        return when, join(badge(step.word, step.tone), _times(step.count)), tag("div", what, why, kind="step")

    headers = ("Time (UTC)", "Event", "Detail")
    if not log.left_out:
        return section("Timeline", table(headers, map(row, [*log.head, *log.tail]), "timeline"))
    kinds = ", ".join(f"{number:,} {word}" for word, number in log.left_out.most_common())
    gap = f"Left out here: {counted(log.left_out.total(), 'event')} ({kinds}). "
    return section(
        "Timeline",
        table(headers, map(row, log.head), "timeline"),
        tag("p", gap, code("fumehood audit"), " has them all.", kind="gap"),
        table(headers, map(row, log.tail), "timeline"),
    )
