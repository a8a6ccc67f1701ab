"""Turns an action into the objects that the principal must be related to."""

import math
import re
from itertools import product
from urllib.parse import unquote

from fumehood.model import Action
from fumehood.policy.conditions import Attributes
from fumehood.policy.deciders import SLOT, UNSAFE, RelationCheck
from fumehood.policy.matching import Rulebook
from fumehood.policy.patterns import UnreadableError, WorkLimit, readings, resource_pattern
from fumehood.policy.rule_types import Rule

MAX_OBJECTS = 32  # for one action under one entry
MAX_OBJECT = 256  # bytes, as in OpenFGA


class CheckMapping:
    """One entry of `checks`. It covers every spelling of a path, and captures only from a plain one."""

    def __init__(self, check: RelationCheck) -> None:
        self.check = check
        self.slots = list(dict.fromkeys(re.findall(SLOT, check.object)))
        self.roots = {slot.partition(".")[0] for slot in self.slots if "." in slot}
        pattern = re.sub(SLOT, "*", check.resource)
        self.scope = Rulebook((Rule(effect="deny", action=check.action, resource=(pattern,)),))
        segments = check.resource.split("/")
        self.places = {segment[1:-1]: at for at, segment in enumerate(segments) if segment.startswith("{")}
        self.length = max(self.places.values(), default=-1) + 1
        self.start = resource_pattern(unquote("/".join(pattern.split("/")[: self.length])), wide=True)

    def covers(self, action: Action) -> bool:
        return bool(self.scope.covering(action))

    def names(self, action: Action) -> bool:
        """A file pattern's further reach may add a check, but must not spare an action from `unmapped`."""
        return bool(self.scope.naming(action))

    def objects(self, action: Action) -> list[str]:
        """One for each item, where an attribute is a list. Raises UnreadableError on any doubt."""
        captured, attributes = self._captures(action), Attributes(action, (), WorkLimit())
        choices = [attributes.values(slot) if "." in slot else [captured[slot]] for slot in self.slots]
        if math.prod(map(len, choices)) > MAX_OBJECTS:
            raise UnreadableError(f"it names over {MAX_OBJECTS} objects")
        return [self._filled(dict(zip(self.slots, values, strict=True))) for values in product(*choices)]

    def _captures(self, action: Action) -> dict[str, str]:
        if not self.places:
            return {}
        start = [unquote(segment) for segment in action.resource.split("/")[: self.length]]
        # Any of these could make the server count the segments differently, and so reach another object.
        ambiguous = any(not segment or re.search(r"[/\\%;\ufffd]", segment) for segment in start)
        climbs = any(
            {".", ".."} & set(re.split(r"[/\\]", path)) for path in readings(action.resource, WorkLimit())
        )
        if ambiguous or climbs or not self.start.matches("/".join(start).casefold()):
            raise UnreadableError("the path can be read in several ways")
        return {name: start[at] for name, at in self.places.items()}

    def _filled(self, values: dict[str, object]) -> str:
        for slot, value in values.items():
            if type(value) not in (str, int):
                raise UnreadableError(f"{slot} is missing, or is neither text nor a whole number")
            text = str(value)
            ambiguous = "/" in text and len(values) > 1  # it could pass for the slash between two slots
            if not text or re.search(UNSAFE, text) or not text.isprintable() or ambiguous:
                raise UnreadableError(f"{slot} cannot be part of an object's name")
        name = re.sub(SLOT, lambda slot: str(values[slot[1]]), self.check.object)
        if len(name.encode()) > MAX_OBJECT:
            raise UnreadableError("the object's name is too long")
        return name
