"""Reads an authorization model in OpenFGA's language, schema 1.1. No I/O."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.deciders import WORD
from fumehood.policy.reader import shown

MAX_MODEL = 256 * 1024
MAX_NESTING = 16  # of parentheses
KEYWORDS = ("or", "and", "but", "not", "from", "with", "self", "this")
LACKING = "remove it, or use an OpenFGA server: give the decider a url and a store"


class Rewrite(msgspec.Struct, frozen=True):
    """A definition, or a part of one. `from` is "`relation` from `through`"."""

    kind: Literal["direct", "computed", "from", "or", "and", "but not"]
    relation: str = ""
    through: str = ""
    parts: "tuple[Rewrite, ...]" = ()

    def leaves(self) -> "Iterator[Rewrite]":
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


class Relation(msgspec.Struct, frozen=True):
    rewrite: Rewrite
    assignable: frozenset[str]  # as written: user, user:* or group#member
    line: int


Model = dict[str, dict[str, Relation]]


class Definition:
    """Parses what follows `define NAME:`."""

    def __init__(self, source: str) -> None:
        self.tokens: list[str] = re.findall(r"but\s+not\b|[\[\](),]|[^\s\[\](),]+", source)[::-1]
        self.assignable: set[str] = set()
        self.rewrite = self._expression(0)
        if self.tokens:
            raise self._unexpected("or, and, but not, or the end of the line")

    def _next(self) -> str:
        return " ".join(self.tokens[-1].split()) if self.tokens else ""

    def _take(self, token: str) -> bool:
        return self._next() == token and bool(self.tokens.pop())

    def _unexpected(self, wanted: str) -> PolicyError:
        if self._next() == "with":
            return PolicyError("the embedded evaluator has no conditions", LACKING)
        found = shown(self._next()) if self.tokens else "the end of the line"
        return PolicyError(f"expected {wanted}, found {found}", "write it like: [user] or viewer from parent")

    def _word(self, wanted: str, pattern: str = WORD) -> str:
        if not re.fullmatch(pattern, self._next()) or self._next() in KEYWORDS:
            raise self._unexpected(wanted)
        return self.tokens.pop()

    def _expression(self, depth: int) -> Rewrite:
        if depth > MAX_NESTING:
            raise PolicyError(f"parentheses nest over {MAX_NESTING} deep", "name a part as its own relation")
        parts = [self._operand(depth)]
        for operator in ("or", "and", "but not"):
            while (operator != "but not" or len(parts) == 1) and self._take(operator):
                parts.append(self._operand(depth))
            if len(parts) > 1:
                if self._next() in ("or", "and", "but not"):
                    raise PolicyError("the order of the operators is unclear", "add parentheses")
                return Rewrite(operator, parts=tuple(parts))
        return parts[0]

    def _operand(self, depth: int) -> Rewrite:
        if self._take("("):
            inner = self._expression(depth + 1)
            if not self._take(")"):
                raise self._unexpected("')'")
            return inner
        if self._take("["):
            if self.assignable:
                raise PolicyError("a relation has one list of types", "join the lists")
            while not self.assignable or self._take(","):
                self.assignable.add(self._word("a type", rf"{WORD}(:\*|#{WORD})?"))
            if not self._take("]"):
                raise self._unexpected("',' or ']'")
            return Rewrite("direct")
        relation = self._word("a relation or a list of types")
        if self._take("from"):
            return Rewrite("from", relation, self._word("a relation"))
        return Rewrite("computed", relation)


def parse_model(source: str) -> Model:
    """Raises PolicyError, which names the line."""
    if len(source) > MAX_MODEL:
        raise PolicyError("is over 256KiB", "make it smaller, or use an OpenFGA server")
    model: Model = {}
    number, last = 0, ""
    try:
        for number, raw in enumerate(re.split(r"\r\n?|\n", source), 1):
            if line := " ".join(re.split(r"(?:^|\s)#", raw)[0].split()):
                last = _read_line(line, number, last, model)
        if not model or last == "relations":
            raise PolicyError(
                "the model ends early", "write model, schema 1.1, then types and their relations"
            )
        for relations in model.values():
            for relation in relations.values():
                number = relation.line
                _check_names(relation, relations, model)
        for relation in _impossible(model):
            number = relation.line
            raise PolicyError("no tuple could ever grant this relation", "give it a way in, such as [user]")
    except PolicyError as error:
        raise error.within(f"line {number}") from None
    return model


# The lines that may follow each kind of line.
_FOLLOWS = {
    "": ("model",),
    "model": ("schema 1.1",),
    "schema": ("type NAME",),
    "type": ("type NAME", "relations"),
    "relations": ("define NAME: ...",),
    "define": ("define NAME: ...", "type NAME"),
}


def _read_line(line: str, number: int, last: str, model: Model) -> str:
    word = line.partition(" ")[0]
    if word in ("condition", "module", "extend") or line == "schema 1.2":
        lacks = "conditions" if word == "condition" else "modules"
        raise PolicyError(f"the embedded evaluator has no {lacks}", LACKING)
    forms = (re.escape(form).replace("NAME", f"({WORD})") for form in _FOLLOWS[last])
    patterns = (form.replace(r":\ \.\.\.", " ?:(.*)") for form in forms)
    found = next(filter(None, (re.fullmatch(pattern, line) for pattern in patterns)), None)
    if not found:
        raise PolicyError(f"{shown(line)} cannot stand here", "write: " + ", or: ".join(_FOLLOWS[last]))
    if word in ("type", "define"):
        name, relations = found[1], next(reversed(model.values()), {})
        if name in KEYWORDS or name in (model if word == "type" else relations):
            raise PolicyError(f"the name {shown(name)} is taken", "choose another")
        if word == "type":
            model[name] = {}
        else:
            parsed = Definition(found[2])
            relations[name] = Relation(parsed.rewrite, frozenset(parsed.assignable), number)
    return word


def _check_names(relation: Relation, siblings: dict[str, Relation], model: Model) -> None:
    for entry in sorted(relation.assignable):
        kind, _, name = entry.removesuffix(":*").partition("#")
        if kind not in model or (name and name not in model[kind]):
            raise PolicyError(f"{shown(entry)} is not defined", "define it, or correct the name")
    for leaf in relation.rewrite.leaves():
        if (name := leaf.through or leaf.relation) and name not in siblings:
            raise PolicyError(f"this type has no relation {shown(name)}", "define it, or correct the name")
        if leaf.kind == "from":
            link = siblings[name]
            if link.rewrite.kind != "direct" or any(re.search("[#:]", entry) for entry in link.assignable):
                raise PolicyError(f"{shown(name)} cannot follow from", "define it as plain types: [folder]")
            if not any(leaf.relation in model.get(kind, ()) for kind in link.assignable):
                raise PolicyError(f"no type in {shown(name)} has {shown(leaf.relation)}", "define it there")


def _impossible(model: Model) -> list[Relation]:
    """The relations that are defined only by one another."""
    waiting = {f"{kind}#{name}": relation for kind in model for name, relation in model[kind].items()}
    blocked: dict[str, set[str]] = {}  # who to look at again, once this one is known to be possible

    def possible(key: str, rewrite: Rewrite) -> bool:
        kind = key.partition("#")[0]
        if rewrite.parts:
            parts = [possible(key, part) for part in rewrite.parts]
            return any(parts) if rewrite.kind == "or" else all(parts) if rewrite.kind == "and" else parts[0]
        ways = list(waiting[key].assignable) if rewrite.kind == "direct" else [f"{kind}#{rewrite.relation}"]
        if rewrite.kind == "from":
            kinds = model[kind][rewrite.through].assignable
            ways = [f"{other}#{rewrite.relation}" for other in kinds if rewrite.relation in model[other]]
        for way in ways:
            blocked.setdefault(way, set()).add(key)
        return any(way not in waiting for way in ways)

    queue = set(waiting)
    while queue:
        if (key := queue.pop()) in waiting and possible(key, waiting[key].rewrite):
            del waiting[key]
            queue |= blocked.pop(key, set())
    return list(waiting.values())
