"""The answers that stand for the rest of one sandbox's run. They are kept in its authority's memory only."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from fumehood.authority.base import BaseAuthority

if TYPE_CHECKING:
    from fumehood.authority.pending import Answer

MAX_STANDING = 256  # past this the oldest is forgotten, and its calls ask again


class Offer(NamedTuple):
    """A scope, as one question offers it."""

    text: str
    key: Hashable  # the calls that it covers, and every reason why they ask
    basis: object  # the rules and the taint when it was offered


class Remembered(NamedTuple):
    id: str  # of the question that was answered
    answer: "Answer"


class Standing:
    """Use it with the authority's lock held."""

    def __init__(self, authority: BaseAuthority) -> None:
        self._authority = authority
        self._answers: dict[Hashable, Remembered] = {}
        self._basis: object = None

    def offer(self, text: str, key: Hashable) -> Offer:
        return Offer(text, key, self._current_basis())

    def is_open(self, offer: Offer) -> bool:
        return offer.basis == self._current_basis()

    def find(self, offer: Offer | None) -> Remembered | None:
        return self._answers.get(offer.key) if offer and self.is_open(offer) else None

    def keep(self, offer: Offer, id: str, answer: "Answer") -> None:
        """Of two answers that cross, a no stays."""
        earlier = self.find(offer)
        if self.is_open(offer) and (not earlier or earlier.answer.approved):
            self._answers[offer.key] = Remembered(id, answer)
        if len(self._answers) > MAX_STANDING:
            del self._answers[next(iter(self._answers))]

    def _current_basis(self) -> object:
        """Every answer lapses when the rules are replaced or the sandbox is tainted."""
        if (basis := (self._authority.edition, self._authority.tainted)) != self._basis:
            self._basis, self._answers = basis, {}
        return basis
