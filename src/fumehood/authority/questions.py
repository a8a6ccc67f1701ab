"""One sandbox's open questions: putting each to a person, and logging what became of it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fumehood.authority.base import BaseAuthority
from fumehood.authority.resources import OpenQuestion
from fumehood.authority.waiting import Inline
from fumehood.authority.wording import SANDBOX_ENDED, cut
from fumehood.errors import FumehoodError
from fumehood.model import Action, Decision, new_id

MAX_PENDING = 32  # more than a person will read, and each one starts `notify`
POLL = 0.025


class Questions:
    def __init__(self, authority: BaseAuthority) -> None:
        self.authority = authority
        self.pending: dict[str, tuple[OpenQuestion, dict[str, Any]]] = {}
        self.closed = False

    async def ask(
        self, actions: Sequence[Action], rule: str | None, shown: dict[str, Any], waiting: Inline
    ) -> tuple[Decision, str | None]:
        """The answer, and the approval's ID. The first action is one that asks."""
        with self.authority.lock:
            if self.closed:
                return Decision("deny", rule, SANDBOX_ENDED, "not_approved", "start another"), None
            if len(self.pending) >= MAX_PENDING:
                reason = f"{MAX_PENDING} requests are waiting for approval already"
                return Decision("deny", rule, reason, "too_many_questions", "see `fumehood approvals`"), None
            try:
                question = self._publish(actions, rule, shown)
            except (FumehoodError, OSError) as error:
                remedy = f"{error}; {getattr(error, 'remedy', '') or 'make room in FUMEHOOD_HOME'}"
                return Decision("deny", rule, "nobody could be asked", "approval_failed", remedy), None
        try:
            self._log(question.id, "asked")
            return await self._wait(question, rule, waiting), question.id
        finally:
            self._withdraw(question.id)

    def close(self) -> None:
        with self.authority.lock:
            self.closed = True
            for id in list(self.pending):
                self._withdraw(id)

    def _publish(self, actions: Sequence[Action], rule: str | None, shown: dict[str, Any]) -> OpenQuestion:
        from fumehood.authority.approvals import request_line

        by, first, id = self.authority, actions[0], new_id("ap")
        line = request_line(id, by.resources.owner, by.policy, actions, rule, shown, by.secrets())
        question = by.resources.publish(by.policy, id, line)
        about = {"action": cut(first.name), "resource": cut(first.resource), "actions": len(actions)}
        self.pending[question.id] = question, about | {"rule": rule}
        return question

    async def _wait(self, question: OpenQuestion, rule: str | None, waiting: Inline) -> Decision:
        while True:
            with self.authority.lock:
                if question.id not in self.pending:
                    return Decision("deny", rule, SANDBOX_ENDED, "not_approved", "start another")
                if answer := question.poll():
                    late = not answer.approved and answer.by == "timeout"
                    status = "approved" if answer.approved else "timeout" if late else "denied"
                    who = {"approved": answer.approved, "by": cut(answer.by), "reason": cut(answer.reason)}
                    self._log(question.id, status, **who)
                    self.pending.pop(question.id)[0].close()
                    break
            await waiting.for_answer(POLL)
        if answer.approved:
            return Decision("allow", rule, "approved", "approved")
        if late:
            remedy = "answer with `fumehood approvals --follow`, or raise `timeout` in [approvals]"
            return Decision("deny", rule, "nobody approved the request in time", "approval_timeout", remedy)
        remedy = f"{answer.by} said no" + (f": {answer.reason}" if answer.reason else "")
        return Decision("deny", rule, "the request was not approved", "not_approved", remedy)

    def _log(self, id: str, status: str, **fields: Any) -> None:
        with self.authority.lock:
            self.authority.log("approval", id=id, status=status, **self.pending[id][1], **fields)

    def _withdraw(self, id: str) -> None:
        with self.authority.lock:
            if id in self.pending:
                with suppress(Exception):  # the request is denied, whether or not this can be logged
                    self._log(id, "withdrawn")
                self.pending.pop(id)[0].close()
