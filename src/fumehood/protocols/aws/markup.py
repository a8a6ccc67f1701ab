"""Bodies in XML: elements, attributes and text in UTF-8. No DTD, so no entities but the built-in five."""

from typing import Any, NoReturn
from xml.parsers import expat

from fumehood.protocols.attributes import MAX_VALUES, Unreadable
from fumehood.protocols.aws.model import Member, Model, Shape
from fumehood.protocols.aws.values import from_text, mistyped, repeated, unknown

MAX_DEPTH = 32


class Element:
    __slots__ = ("attributes", "children", "name", "text")

    def __init__(self, name: str, attributes: dict[str, str]) -> None:
        self.name = name
        self.attributes = {key: value for key, value in attributes.items() if not key.startswith("xmlns")}
        self.children: list[Element] = []
        self.text: list[str] = []


def parse(body: bytes) -> Element:
    stack, count = [Element("", {})], 0

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal count
        count += 1
        if len(stack) > MAX_DEPTH or count > MAX_VALUES:
            raise Unreadable(f"its XML is over {MAX_DEPTH} deep, or has over {MAX_VALUES} elements")
        stack[-1].children.append(element := Element(name, attributes))
        stack.append(element)

    def declared(_version: str, encoding: str | None, _standalone: int) -> None:
        if (encoding or "utf-8").lower() != "utf-8":
            raise Unreadable("its XML is not in UTF-8")

    def refuse(*_: object) -> NoReturn:  # parsers differ on the text that a comment or a section splits
        raise Unreadable("its XML has a DTD, a comment, CDATA or a processing instruction")

    if b"\0" in body:
        raise Unreadable("its XML is not in UTF-8")
    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    parser.StartElementHandler, parser.XmlDeclHandler = start, declared
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].text.append(text)
    parser.StartDoctypeDeclHandler = parser.CommentHandler = refuse
    parser.ProcessingInstructionHandler = parser.StartCdataSectionHandler = refuse
    try:
        parser.Parse(body, True)
    except expat.ExpatError:
        raise Unreadable("its XML is not well formed") from None
    return stack[0].children[0]


def from_xml(model: Model, shape: Shape, element: Element) -> Any:
    def inner(member: Member, child: Element) -> Any:
        return from_xml(model, model.shapes[member.shape], child)

    text = "".join(element.text)
    if element.attributes and shape.type != "structure":
        raise unknown(min(element.attributes))
    if shape.type not in ("structure", "list") and not element.children:
        return from_text(shape.type, text, element.name)
    if text.strip():
        raise mistyped(element.name)
    if shape.member and all(c.name == model.name_of(shape.member, "member") for c in element.children):
        return [inner(shape.member, child) for child in element.children]
    if shape.type != "structure":
        raise mistyped(element.name)
    fields = {(model.name_of(m, f), m.xml_attribute): f for f, m in shape.members.items() if not m.location}
    found: dict[str, Any] = {}
    for name, value in element.attributes.items():
        if (name, True) not in fields:
            raise unknown(name)
        found[fields[name, True]] = value
    for child in element.children:
        if (field := fields.get((child.name, False))) is None:
            raise unknown(child.name)
        member = shape.members[field]
        within = model.shapes[member.shape]
        if within.member and (member.flattened or within.flattened):
            found.setdefault(field, []).append(inner(within.member, child))
        elif field in found:
            raise repeated(field)
        else:
            found[field] = inner(member, child)
    return found
