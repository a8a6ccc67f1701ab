"""Finds the operation that a GraphQL document runs, and its fields. No I/O."""

import re

MAX_SIZE = 1024 * 1024
MAX_TOKENS = 100_000
MAX_DEPTH = 64

# Parsers disagree on where a comment ends if it holds these, and on what they may be elsewhere.
ODD = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f\x85\u2028\u2029]|\r(?!\n)")
# Each possessive group ends in a branch that fails, or Python before 3.11.5 would misread it.
TOKEN = re.compile(
    r"""(?:[ \t\r\n,]++|\#[^\r\n]*+|(?!))*+(
      [_A-Za-z][_0-9A-Za-z]*+ | \.\.\. | [!$():=@\[\]{}] | \Z
    | -?(?:0|[1-9][0-9]*+)(?:\.[0-9]++|(?!))?+(?:[eE][-+]?[0-9]++|(?!))?+(?![._0-9A-Za-z])
    | "{3}(?:[^"\\]++|\\(?!\\*+"{3})|"(?!"")|(?!))*+"{3}(?!")  # an escaped end is read in more ways than one
    | "(?!"")(?:[^"\\\r\n]++|\\["\\/bfnrt]|\\u[0-9A-Fa-f]{4}|(?!))*+"
    )""",
    re.VERBOSE,
)
OPERATIONS = ("query", "mutation", "subscription")

Selection = list[tuple[str, bool]]  # each field, or "...name" for a fragment; and whether it is nested


class BadDocument(ValueError):
    """The text says why, and quotes nothing of the document."""


def summarize(text: str, operation_name: str | None = None) -> tuple[str, list[str], list[str]]:
    """The operation's type, and its top-level and nested fields. A directive that may skip one is ignored."""
    document = Document(text)
    if operation_name is None and len(document.operations) == 1:
        operation_name = next(iter(document.operations))
    if operation_name is None or operation_name not in document.operations:
        raise BadDocument("operationName does not pick one operation of the GraphQL document")
    kind, selection = document.operations[operation_name]
    seen: dict[tuple[str, bool], None] = {}
    pending = selection[::-1]
    while pending:
        name, nested = entry = pending.pop()
        if entry not in seen:
            seen[entry] = None
            if name.startswith("..."):
                if name not in document.fragments:
                    raise BadDocument("a GraphQL fragment is not defined")
                pending += [(inner, nested or below) for inner, below in document.fragments[name][::-1]]
    fields = [(name, nested) for name, nested in seen if not name.startswith("...")]
    return kind, [name for name, nested in fields if not nested], [name for name, nested in fields if nested]


def tokenize(text: str) -> list[str]:
    if len(text) > MAX_SIZE or ODD.search(text):
        raise BadDocument("the GraphQL document is too large, or holds a control character")
    tokens: list[str] = []
    at = 0
    while len(tokens) <= MAX_TOKENS:
        if not (token := TOKEN.match(text, at)):
            raise BadDocument("the GraphQL document is malformed")
        if not token[1]:
            return tokens
        tokens.append(token[1])
        at = token.end()
    raise BadDocument("the GraphQL document is too large")


class Document:
    def __init__(self, text: str) -> None:
        self.tokens = ["", *reversed(tokenize(text))]  # the next is the last
        self.operations: dict[str, tuple[str, Selection]] = {}
        self.fragments: dict[str, Selection] = {}
        while self.tokens[-1]:
            self.definition()
        if "" in self.operations and len(self.operations) > 1:
            raise BadDocument("a GraphQL operation without a name is not the only one")

    def skip(self, token: str) -> bool:
        if found := self.tokens[-1] == token:
            self.tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise BadDocument("the GraphQL document is malformed")

    def name(self) -> str:
        if not self.tokens[-1].isidentifier():
            raise BadDocument("the GraphQL document is malformed")
        return self.tokens.pop()

    def definition(self) -> None:
        kind = "query" if self.tokens[-1] == "{" else self.name()
        if kind == "fragment":
            name = "..." + self.name()
            self.expect("on")
            self.name()
        elif kind in OPERATIONS:
            name = self.name() if self.tokens[-1].isidentifier() else ""
            if self.skip("("):
                self.variables()
        else:
            raise BadDocument("the GraphQL document defines something other than operations and fragments")
        if name in self.operations or name in self.fragments:
            raise BadDocument("the GraphQL document defines a name twice")
        self.directives()
        if kind == "fragment":
            self.fragments[name] = self.selection(1)
        else:
            self.operations[name] = kind, self.selection(1)

    def variables(self) -> None:
        while not self.skip(")"):
            self.expect("$")
            self.name()
            self.expect(":")
            lists = 0
            while self.skip("["):
                lists += 1
            self.name()
            for _ in range(lists):
                self.skip("!")
                self.expect("]")
            self.skip("!")
            if self.skip("="):
                self.value(1)
            self.directives()

    def selection(self, depth: int) -> Selection:
        check_depth(depth)
        self.expect("{")
        names: Selection = []
        while not (names and self.skip("}")):
            if not self.skip("..."):
                name = self.name()
                names.append((self.name() if self.skip(":") else name, False))
                self.arguments()
                self.directives()
                if self.tokens[-1] == "{":
                    names += dict.fromkeys((inner, True) for inner, _ in self.selection(depth + 1))
            elif self.tokens[-1] in ("on", "@", "{"):
                if self.skip("on"):
                    self.name()
                self.directives()
                names += self.selection(depth + 1)
            else:
                names.append(("..." + self.name(), False))
                self.directives()
        return names

    def directives(self) -> None:
        while self.skip("@"):
            self.name()
            self.arguments()

    def arguments(self) -> None:
        if self.skip("("):
            self.named_values(")", 1)

    def named_values(self, closing: str, depth: int) -> None:
        while not self.skip(closing):
            self.name()
            self.expect(":")
            self.value(depth)

    def value(self, depth: int) -> None:
        check_depth(depth)
        if self.skip("["):
            while not self.skip("]"):
                self.value(depth + 1)
        elif self.skip("{"):
            self.named_values("}", depth + 1)
        elif self.tokens[-1].startswith(tuple('"-0123456789')):
            self.tokens.pop()
        else:
            self.skip("$")
            self.name()


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise BadDocument(f"the GraphQL document is nested more than {MAX_DEPTH} deep")
