"""How a command ended, in words that a model can act on.

A model is trusted no more than the workload. So it gets a denial's reason, but never its remedy or a
result's warnings: those are for the user, and name host paths and other rules.
"""

from fumehood.model import Denial, Result, format_limit, plain

REFUSED = 125  # the exit code of a command that was not run, as on the command line
DEFAULT_TIMEOUT = 120.0  # where the policy has none: a command that hangs would hang the agent
MAX_DENIALS = 10
MAX_FIELD = 300  # characters; the workload chooses a resource's length

LIMITS = {
    "timeout": "The command timed out after {} and was killed. Split the work into shorter commands.",
    "lifetime": "The sandbox reached its lifetime of {} and has ended. Tell the user.",
    "memory": "A process ran out of memory at the limit of {} and was killed. Use less at once.",
    "processes": "The limit of {} processes and threads was reached. Run fewer at once.",
    "disk": "The command wrote too much to disk (the limit is {}) and was stopped. Delete what it left.",
    "scratch": "The scratch space of {} is full. Delete temporary files.",
}
UNCUT = "Send it to a file, and read the part that you need."
STATUS = "`cat $FUMEHOOD_STATUS` shows what the sandbox allows, and what it has just refused."
FINAL = "The sandbox's policy refused this, so retrying will not help. If you need it, ask the user."
# Programs seldom meet these outside a sandbox. The test is on the output alone, so it tells nothing new.
SANDBOX_ERRORS = (b"Read-only file system", b"Device or resource busy")
UNANSWERED = "No person answered. Ask the user to watch for the approval, then try again."
UNANSWERED_CODES = ("approval_timeout", "too_many_questions")
LEADS = {"failed": "Failed, and may have taken effect", "not_sent": "Not sent"}
FAILURES = {
    "failed": "Find out whether the failed call took effect before you send it again.",
    "not_sent": "The policy allows the call, but it did not reach its server. If that lasts, tell the user.",
}


def explain(result: Result) -> str:
    """Short lines to append to a tool's output. Empty when the exit code says it all."""
    lines = [
        words.format(format_limit(name, limit.value))
        for name, words in LIMITS.items()
        if (limit := result.limits.get(name)) and limit.hit and limit.value is not None
    ]
    if not lines and result.status == "signaled":
        lines.append(f"The command was killed by signal {result.signal}.")
    elif not lines and result.status != "exited":
        lines.append(f"The command was stopped: {result.status.replace('_', ' ')}.")
    for name in ("stdout", "stderr"):
        if result[f"{name}_truncated"]:
            lines.append(f"Only the start of {name} was kept. {UNCUT}")
    denials = list(dict.fromkeys(map(denied, result.denials)))
    lines += denials[:MAX_DENIALS]
    if more := len(denials[MAX_DENIALS:]) + result.denials_dropped:
        lines.append(f"And {more} more denials.")
    may_be_policy = any(words in result.stderr_bytes[-4096:] for words in SANDBOX_ERRORS)
    lines += [STATUS] * bool(denials or (result.exit_code and may_be_policy))
    advice = (
        UNANSWERED if denial.code in UNANSWERED_CODES else FAILURES.get(denial.outcome, FINAL)
        for denial in result.denials
    )
    lines += dict.fromkeys(advice)
    return "\n".join(lines)


def command_timeout(asked: float | None, policy_timeout: float | None) -> float:
    """A command's own timeout replaces the policy's. The model chooses it, so it may only be shorter."""
    wanted = asked or policy_timeout or DEFAULT_TIMEOUT
    return min(wanted, policy_timeout or wanted)


def with_note(output: str, note: str) -> str:
    """The note starts a line of its own."""
    return f"{output}\n{note}" if note and output and not output.endswith("\n") else output + note


def denied(denial: Denial) -> str:
    reason = denial.reason_for_workload()
    lead = LEADS.get(denial.outcome, "Denied")
    return f"{lead}: {one_line(denial.action)} {one_line(denial.resource)}: {one_line(reason)}"


def one_line(text: str) -> str:
    """Short, and with controls as escapes, so that a chosen name cannot pass for a line of ours."""
    return plain(text[:MAX_FIELD] + ("..." if text[MAX_FIELD:] else ""))
