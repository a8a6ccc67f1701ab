"""What the supervisor writes about one sandbox. All free text passes through the log's redaction here."""

from typing import Any

import msgspec

import fumehood
from fumehood.errors import FumehoodError
from fumehood.evidence.audit import AuditLog
from fumehood.model import Denial, Limit, Result
from fumehood.policy import Policy
from fumehood.supervisor import messages
from fumehood.supervisor.plan import Plan

# Of records that only observe. Past this a workload could fill the disk, and so stop other sandboxes.
MAX_INFERRED = 10_000
FREE_TEXT = ("resource", "reason", "remedy")


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


class Journal:
    def __init__(self, request: messages.Start, mirror: int | None) -> None:
        keep = request.policy.audit.keep
        self.log = AuditLog(request.state, request.id, keep=keep, mirror=mirror, redact=request.redact)
        self.scrub = self.log.scrub
        self.policy_hash = request.policy.digest()
        self.workspace = self.scrub(request.workspace or "") or None
        self.labels = {name: self.scrub(value) for name, value in request.labels.items()}
        self.policy = request.policy
        self.failed = False
        self.inferred = 0

    def started(self, plan: Plan, limits: dict[str, Limit], kernel: dict[str, Any]) -> None:
        """Holds all that an attestation says, so that a later release need assume nothing about this run."""
        if self.log.redacting:
            mounts = [mount | {"target": self.scrub(mount["target"])} for mount in kernel["mounts"]]
            kernel = kernel | {"mounts": mounts}
        services = {
            name: {
                "protocol": service.protocol,
                "host": service.endpoint.host,
                "port": service.endpoint.port,
                "has_secret": service.secret is not None,
            }
            for name, service in self.policy.services.items()
        }
        self.log.append(
            "sandbox.start",
            version=fumehood.__version__,
            workspace=self.scrub(plan.workspace),
            mode=plan.mode,
            network=plan.network,
            allow=self.policy.network.allow,
            publish=self.policy.network.publish,
            services=services,
            policy_hash=self.policy_hash,
            labels=self.labels,
            limits=limits,
            kernel=kernel,
        )

    def command_started(self, request: messages.Execute) -> None:
        self.log.redact(map(text, request.env.values()))
        self.log.append(
            "exec.start",
            id=request.id,
            argv=[self.scrub(text(word)) for word in request.argv],
            cwd=self.scrub(text(request.cwd)),
            env_names=list(map(text, request.env)),
        )

    def command_finished(self, result: Result) -> None:
        self.failed |= bool(result.exit_code)
        self.log.append(
            "exec.finish",
            id=result.id,
            status=result.status,
            exit_code=result.exit_code,
            signal=result.signal,
            elapsed_s=result.elapsed_s,
            usage=result.usage,
            limits=result.limits,
            denials=list(map(self.scrubbed, result.denials)),
            denials_dropped=result.denials_dropped,
            warnings=list(map(self.scrub, result.warnings)),
        )

    def denied(self, denial: Denial, inferred: bool) -> None:
        self.failed = True
        self.inferred += inferred
        if not inferred or self.inferred <= MAX_INFERRED:
            details = {"inferred": True} if inferred else {}
            self.log.append("decision", effect="deny", **self.scrubbed(denial), **details)

    def record(self, type: str, /, **fields: Any) -> int:
        """For the authority's events."""
        if self.log.redacting:
            fields |= {name: self.scrub(fields[name]) for name in FREE_TEXT if fields.get(name)}
        return self.log.append(type, **fields)

    def rules_updated(self, policy: Policy) -> None:
        self.log.append("rules.update", policy_hash=policy.digest())
        self.policy_hash = policy.digest()

    def scrubbed(self, denial: Denial) -> dict[str, Any]:
        texts = {name: self.scrub(denial[name]) for name in FREE_TEXT}
        return msgspec.structs.asdict(denial) | texts

    def path(self) -> str | None:
        return self.log.path if self.log.kept(self.failed) else None

    def seal(self, reason: str, refusal: FumehoodError | None, warnings: list[str], **facts: Any) -> None:
        details: dict[str, Any] = {"reason": reason, "warnings": list(map(self.scrub, warnings))}
        if self.inferred > MAX_INFERRED:
            details["inferred_dropped"] = self.inferred - MAX_INFERRED
        try:
            if refusal:
                words = {"error": self.scrub(refusal.message), "remedy": self.scrub(refusal.remedy)}
                self.log.append("setup.failed", **words, workspace=self.workspace, labels=self.labels)
        finally:
            self.log.seal(self.policy_hash, failed=self.failed or reason != "closed", **details, **facts)
