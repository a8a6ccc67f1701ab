"""The questions about hosts that the policy does not name: one for each host and port, and only so many.

A question is a task of its own. So it serves every connection that waits for it, and it outlasts a client
that gives up. Each connection is still decided, paid for and logged by itself.
"""

import asyncio
import select
import socket
import time
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any

from fumehood.authority import Authority
from fumehood.authority.standing import Offer
from fumehood.authority.unlisted import host_of
from fumehood.authority.waiting import Inline
from fumehood.authority.wording import SANDBOX_ENDED, grant
from fumehood.model import Action, Decision, format_duration
from fumehood.policy.network import UNLISTED

MAX_OPEN = 8  # which leaves most of the sandbox's questions to its ask rules
MAX_WAITING = 512  # connections
MAX_FRUITLESS = 16  # questions that got no yes; then there is room for one more in each RECOVERY_SECONDS
RECOVERY_SECONDS = 60
BURST_SECONDS = 10  # npm opens one connection, and the others once that has answered
RETRY_SECONDS = 300  # that a yes is kept if its client has given up
REFUSAL_SECONDS = 30  # that a no stands, since clients retry at once
COVERS = (
    f"the connections that wait, or else the next within {format_duration(RETRY_SECONDS)}; "
    f"and others that begin within {format_duration(BURST_SECONDS)}, while one of those is open"
)
Answered = tuple[Decision, str | None]  # with the approval's ID
Ask = Callable[[], Coroutine[Any, Any, Answered]]


class Superseded(BaseException):
    """The question was withdrawn, so its connections are decided anew. The pipeline lets this through."""


class SharedQuestion:
    def __init__(self, action: Action, basis: object, task: "asyncio.Task[Answered]") -> None:
        self.action, self.basis, self.task = action, basis, task
        self.until = float("inf")  # when its answer lapses
        self.connections: int | None = None  # that a yes let through and are open; None before the first

    def stands(self) -> bool:
        return time.monotonic() < self.until and self.connections != 0

    def cover(self, connection: "asyncio.Task[Any]") -> None:
        def closed(_: object) -> None:
            assert self.connections
            self.connections -= 1

        if self.connections is None:
            self.until = time.monotonic() + BURST_SECONDS
        self.connections = (self.connections or 0) + 1
        connection.add_done_callback(closed)


class UnlistedHosts:
    def __init__(self, authority: Authority, spawn: Callable[..., "asyncio.Task[Any]"]) -> None:
        self.authority, self.spawn = authority, spawn
        self.questions: dict[Hashable, SharedQuestion] = {}  # by host, port and the grounds for asking
        self.waiting, self.most_waiting = 0, MAX_WAITING
        self.room, self.room_at = float(MAX_FRUITLESS), time.monotonic()
        authority.on_taint = self.withdraw_outdated

    async def authorize(self, action: Action, client: socket.socket) -> Decision:
        """Decides one connection, in the task that lasts as long as it does."""
        while True:
            try:
                return await self.authority.authorize([action], questions=Asker(self, client))
            except Superseded:
                continue

    def withdraw_outdated(self) -> None:
        """A host that has been allowed is no question, and no answer outlasts new rules or taint."""
        for key, question in list(self.questions.items()):
            if question.basis != self.basis() or not self.authority.is_unlisted(question.action):
                del self.questions[key]
                question.task.cancel()

    def basis(self) -> object:
        return self.authority.edition, self.authority.tainted

    async def answer_for(self, action: Action, key: Hashable, ask: Ask, client: socket.socket) -> Answered:
        question = self.questions.get(key)
        if not (question and question.stands()):
            if reason := self.why_no_more():
                return self.refusal(action, "too_many_questions", reason, "see `fumehood approvals`"), None
            question = self.questions[key] = self.put(action, ask)
        if not question.task.done():
            if self.waiting >= self.most_waiting:
                reason = f"{self.waiting} connections are waiting for approval already"
                return self.refusal(action, "too_many_questions", reason, "see `fumehood approvals`"), None
            await self.wait_for(question, client)
        if self.questions.get(key) is not question and not self.is_no(question):
            raise Superseded
        answer, approval = question.task.result()
        if answer.effect == "allow":
            connection = asyncio.current_task()
            assert connection
            question.cover(connection)
        elif answer.reason != SANDBOX_ENDED:
            answer = self.refusal(action, answer.code, answer.reason, answer.remedy)
        return answer, approval

    @staticmethod
    def is_no(question: SharedQuestion) -> bool:
        """Raises what the question raised."""
        return not question.task.cancelled() and question.task.result()[0].effect != "allow"

    async def wait_for(self, question: SharedQuestion, client: socket.socket) -> None:
        self.waiting += 1
        try:
            await asyncio.wait([question.task])
            if has_hung_up(client):  # it must not use up the yes that its retry will need
                raise asyncio.CancelledError
        except asyncio.CancelledError:
            reason = "the client gave up while the connection waited for a person's approval"
            no = self.refusal(question.action, "unanswered", reason, "answer the question, and try again")
            self.authority.refuse(question.action, no.code, no.reason, no.remedy)
            raise
        finally:
            self.waiting -= 1

    def why_no_more(self) -> str:
        """Empty if the person may be asked one more question."""
        now = time.monotonic()
        self.room = min(self.room + (now - self.room_at) / RECOVERY_SECONDS, MAX_FRUITLESS)
        self.room_at = now
        self.questions = {key: one for key, one in self.questions.items() if one.stands()}
        pending = sum(not one.task.done() for one in self.questions.values())
        if pending >= MAX_OPEN:
            return f"{MAX_OPEN} other hosts are waiting for approval already"
        if self.room - pending < 1:
            return "so many hosts were not approved that a person is asked about only one a minute"
        return ""

    def put(self, action: Action, ask: Ask) -> SharedQuestion:
        async def asked() -> Answered:
            seconds = 0
            try:
                answer, approval = await ask()
                is_yes = answer.effect == "allow"
                seconds = RETRY_SECONDS if is_yes else REFUSAL_SECONDS * (answer.code == "not_approved")
                self.room -= not is_yes
                return answer, approval
            finally:
                question.until = time.monotonic() + seconds

        question = SharedQuestion(action, self.basis(), self.spawn(asked()))
        question.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # none may wait
        return question

    def refusal(self, action: Action, code: str, reason: str, remedy: str) -> Decision:
        remedy = f"{remedy}; to allow it, {grant(action, self.authority.widenable_as)}"
        return Decision("deny", UNLISTED, reason, code, remedy)


class Asker:
    """Takes the place of the sandbox's `Questions` in one connection's way through the pipeline."""

    def __init__(self, hosts: UnlistedHosts, client: socket.socket) -> None:
        self.hosts, self.client = hosts, client
        self.standing = hosts.authority.questions.standing

    async def ask(
        self,
        actions: Sequence[Action],
        rule: str | None,
        shown: dict[str, Any],
        waiting: Inline,
        offer: Offer | None,
    ) -> Answered:
        authority, (action,) = self.hosts.authority, actions
        if not authority.is_unlisted(action):
            return await authority.questions.ask(actions, rule, shown, waiting, offer)
        shown = shown | {"a yes covers": COVERS}
        if address := authority.policy.network.resolve.get(host_of(action)):
            shown["address"] = address
        elif host_of(action) in authority.policy.network.private:
            shown["address"] = "may be private"
        key = action.resource, offer and offer.key
        return await self.hosts.answer_for(
            action, key, lambda: authority.questions.ask(actions, rule, shown, waiting, offer), self.client
        )


def has_hung_up(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))
