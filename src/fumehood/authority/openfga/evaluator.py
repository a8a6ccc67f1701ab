"""Answers OpenFGA checks from a model and tuples. No I/O.

An answer is True, False or None. None stands for a cycle or too great a depth, and never grants: not even
on the right of `but not`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fumehood.authority.openfga.language import Model, Rewrite
from fumehood.policy.reader import shown

MAX_DEPTH = 25  # tuples followed in a row, as in OpenFGA
MAX_STEPS = 200_000  # in one check
MAX_NAME = 512

Node = tuple[str, str]  # an object and a relation


class Fact(NamedTuple):
    """What OpenFGA calls a tuple."""

    user: str
    relation: str
    object: str


class CheckError(Exception):
    """The check has no answer."""


class InvalidCheckError(CheckError):
    """It is malformed, or names what the model lacks."""


class TooComplexError(CheckError):
    """The limit on depth or work was reached."""


def type_of(name: str) -> str:
    return name.partition(":")[0]


def shape_of(user: str) -> str:
    """As a model lists it: user, user:* or group#member."""
    return user if user.endswith(":*") else type_of(user) + "".join(user.partition("#")[1:])


def fault(model: Model, fact: Fact, stored: bool = True) -> str:
    """Why the model does not permit this tuple, or this check if it is not `stored`. Empty if it does."""
    plain = r"[^\s:#]+:(?!\*(#|\Z))[^\s:#]+"
    for name, form in ((fact.object, plain), (fact.user, rf"{plain}(#[^\s:#*]+)?|[^\s:#]+:\*")):
        if len(name) > MAX_NAME or not name.isprintable() or not re.fullmatch(form, name):
            return f"{shown(name)} is not of the form TYPE:ID"
        if type_of(name) not in model:
            return f"the model has no type {shown(type_of(name))}"
    for name, relation in ((fact.object, fact.relation), fact.user.partition("#")[::2]):
        if (relation or name is fact.object) and relation not in model[type_of(name)]:
            return f"the type {shown(type_of(name))} has no relation {shown(relation)}"
    if stored and shape_of(fact.user) not in model[type_of(fact.object)][fact.relation].assignable:
        return f"{shown(fact.relation)} cannot be given to {shown(shape_of(fact.user))}"
    return ""


class Graph:
    """Tuples that the model does not permit count for nothing, as in a store whose model has changed."""

    def __init__(self, model: Model, facts: Iterable[Fact]) -> None:
        self.model = model
        self.users: dict[Node, dict[str, None]] = {}  # ordered, so that the work done is always the same
        self.usersets: dict[Node, list[Node]] = {}
        for fact in dict.fromkeys(facts):
            if not fault(model, fact):
                node, (group, _, relation) = (fact.object, fact.relation), fact.user.partition("#")
                self.users.setdefault(node, {})[fact.user] = None
                if relation:
                    self.usersets.setdefault(node, []).append((group, relation))

    def check(self, question: Fact) -> bool:
        if why := fault(self.model, question, stored=False):
            raise InvalidCheckError(why)
        search = Traversal(self, question.user)
        try:
            answer = search.visit((question.object, question.relation), 0)
        except RecursionError:
            raise TooComplexError("the model's relations nest too deeply") from None
        if answer is None and search.too_deep:
            raise TooComplexError(f"the check follows over {MAX_DEPTH} tuples in a row")
        return answer is True


class Traversal:
    """The state of one check, as it walks the graph."""

    def __init__(self, graph: Graph, user: str) -> None:
        self.model, self.graph, self.user = graph.model, graph, user
        self.names = (user,) if "#" in user else (user, type_of(user) + ":*")
        self.known: dict[Node, bool] = {}
        self.open: dict[Node, bool] = {}  # those being worked out, and whether a cycle has led back to each
        self.doubtful: dict[Node, int] = {}  # the least depth at which each had no answer
        self.steps, self.too_deep = 0, False

    def visit(self, node: Node, depth: int) -> bool | None:
        self._step()
        if "#".join(node) == self.user:
            return True
        if node in self.known:
            return self.known[node]
        if node in self.open:
            self.open[node] = True
            return None
        if depth >= self.doubtful.get(node, MAX_DEPTH):
            self.too_deep |= depth >= MAX_DEPTH
            return None
        self.open[node] = False
        answer = self._evaluate(self.model[type_of(node[0])][node[1]].rewrite, node, depth)
        if self.open.pop(node) and answer is not None:
            self.doubtful.clear()  # some of the doubts were about this node
        if answer is None:
            self.doubtful[node] = depth
        else:
            self.known[node] = answer
        return answer

    def _step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise TooComplexError("the check takes too much work")

    def _evaluate(self, rewrite: Rewrite, node: Node, depth: int) -> bool | None:
        self._step()
        if rewrite.kind == "computed":
            return self.visit((node[0], rewrite.relation), depth)
        if rewrite.kind == "direct":
            if any(name in self.graph.users.get(node, ()) for name in self.names):
                return True
            return _combine((self.visit(one, depth + 1) for one in self.graph.usersets.get(node, ())), True)
        if rewrite.kind == "from":
            return _combine((self.visit(one, depth + 1) for one in self._parents(node[0], rewrite)), True)
        answers = (self._evaluate(part, node, depth) for part in rewrite.parts)
        if rewrite.kind == "but not":
            answers = (not one if index and one is not None else one for index, one in enumerate(answers))
        return _combine(answers, rewrite.kind == "or")

    def _parents(self, child: str, rewrite: Rewrite) -> Iterator[Node]:
        for parent in self.graph.users.get((child, rewrite.through), ()):
            self._step()
            if rewrite.relation in self.model[type_of(parent)]:
                yield parent, rewrite.relation


def _combine(answers: Iterable[bool | None], decisive: bool) -> bool | None:
    """One True decides a union, and one False an intersection, whatever is in doubt."""
    result: bool | None = not decisive
    for answer in answers:
        if answer is decisive:
            return decisive
        if answer is None:
            result = None
    return result
