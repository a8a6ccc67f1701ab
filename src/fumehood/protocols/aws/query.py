"""The query and ec2 protocols, in which nested parameters are flattened into dotted names."""

from typing import Any

from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.model import Member, Model, Shape
from fumehood.protocols.aws.values import from_text, mistyped, repeated, unknown

MAX_DEPTH = 32  # parts of one name; the deepest in EC2 has about ten


def tree_of(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in pairs:
        *parents, last = name.split(".", MAX_DEPTH)
        if len(parents) == MAX_DEPTH:
            raise Unreadable(f"a parameter is nested more than {MAX_DEPTH} deep")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise repeated(name)
        if last in node:
            raise repeated(name)
        node[last] = value
    return tree


def wire_name(model: Model, member: Member, field: str) -> str:
    if model.metadata.speaks("ec2"):
        name = model.name_of(member, "")
        return member.query_name or name[:1].upper() + name[1:] or field
    return model.name_of(member, field)


def from_tree(model: Model, shape: Shape, node: Any, name: str, flattened: bool = False) -> Any:
    def inner(member: Member, node: Any, name: str = name) -> Any:
        return from_tree(model, model.shapes[member.shape], node, name, member.flattened)

    def entries(wrapper: str) -> list[Any]:
        """Servers differ on gaps and on leading zeros, so the numbers are exactly 1 to n."""
        items = node
        if not (flattened or shape.flattened or model.metadata.speaks("ec2")):
            items = node.get(wrapper) if len(node) == 1 else None
        if not isinstance(items, dict) or items.keys() != {str(n + 1) for n in range(len(items))}:
            raise mistyped(name)
        return [items[str(n + 1)] for n in range(len(items))]

    if isinstance(node, str):
        return [] if shape.member and not node else from_text(shape.type, node, name)
    if shape.member:
        return [inner(shape.member, item) for item in entries(model.name_of(shape.member, "member"))]
    if shape.key and shape.value:
        key, value, table = wire_name(model, shape.key, "key"), wire_name(model, shape.value, "value"), {}
        for entry in entries("entry"):
            if not isinstance(entry, dict) or entry.keys() != {key, value} or not isinstance(entry[key], str):
                raise mistyped(name)
            if entry[key] in table:
                raise repeated(name)
            table[entry[key]] = inner(shape.value, entry[value])
        return table
    if shape.type != "structure":
        raise mistyped(name)
    fields, found = {}, {}
    for field, member in shape.members.items():
        fields[wire_name(model, member, field)] = field
        within = model.shapes[member.shape]
        if within.member and (within.flattened or member.flattened):  # it goes by the name of its items
            fields[model.name_of(within.member, wire_name(model, member, field))] = field
    for key, item in node.items():
        if key not in fields:
            raise unknown(key)
        if fields[key] in found:
            raise repeated(key)
        found[fields[key]] = inner(shape.members[fields[key]], item, fields[key])
    return found
