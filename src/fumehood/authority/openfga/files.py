"""Loads the embedded evaluator's two files."""

import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from fumehood.authority.openfga.evaluator import Fact, Graph, fault
from fumehood.authority.openfga.language import LACKING, Model, parse_model
from fumehood.errors import PolicyError
from fumehood.policy.reader import errors_at

MAX_FILE = 8 * 1024 * 1024
MAX_NESTING = 8
SHAPE = "write a list of entries, each with just user, relation and object"


def load_graph(model_file: str, tuples_file: str) -> Graph:
    with errors_at(repr(model_file)):
        model = parse_model(_read(model_file))
    with errors_at(repr(tuples_file)):
        return Graph(model, parse_tuples(_read(tuples_file), os.path.splitext(tuples_file)[1].lower(), model))


def _read(name: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise PolicyError("is not a regular file", "name one")
        with open(name, "rb") as file:
            data = file.read(MAX_FILE + 1)
        if len(data) > MAX_FILE:
            raise PolicyError("is over 8MiB", "make it smaller, or use an OpenFGA server")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PolicyError(f"cannot be read: {error.strerror}", "paths start at the policy's folder") from None
    except UnicodeError:
        raise PolicyError("is not valid UTF-8", "save it as UTF-8") from None


def parse_tuples(source: str, suffix: str, model: Model) -> list[Fact]:
    """Refuses a tuple that the model does not permit: left out, a misspelt ban would ban nobody."""
    facts = []
    for place, fact in _entries(source, suffix) if suffix in (".json", ".yaml", ".yml") else _lines(source):
        if why := fault(model, fact):
            raise PolicyError(f"{place}: {why}", "correct the tuple or the model")
        facts.append(fact)
    return facts


def _lines(source: str) -> Iterator[tuple[str, Fact]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", source), 1):
        if words := re.split(r"(?:^|\s)#", line)[0].split():
            if len(words) != 3:
                remedy = "write: user:anne reader doc:plan; or name the file .json or .yaml if it is that"
                raise PolicyError(f"line {number}: expected a user, a relation and an object", remedy)
            yield f"line {number}", Fact(*words)


def _entries(source: str, suffix: str) -> Iterator[tuple[str, Fact]]:
    data = _json(source) if suffix == ".json" else _yaml(source)
    if isinstance(data, dict) and {key for key in data if data[key] or key == "tuples"} == {"tuples"}:
        data = data["tuples"]  # as the Read API gives them, provided that no page is missing
    if not isinstance(data, list):
        raise PolicyError("is not a whole list of tuples", SHAPE)
    for number, entry in enumerate(data, 1):
        if isinstance(entry, dict) and "key" in entry and entry.keys() <= {"key", "timestamp"}:
            entry = entry["key"]
        fields = dict(entry) if isinstance(entry, dict) else {}
        if fields.pop("condition", None):
            raise PolicyError(f"tuple {number}: the embedded evaluator has no conditions", LACKING)
        if fields.keys() != set(Fact._fields) or not all(isinstance(value, str) for value in fields.values()):
            raise PolicyError(f"tuple {number}: expected user, relation and object, as text", SHAPE)
        yield f"tuple {number}", Fact(**fields)


def _table(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key, _ in pairs) or len(table := dict(pairs)) < len(pairs):
        raise PolicyError("a key is repeated, or is not text", SHAPE)
    return table


def _json(source: str) -> Any:
    try:
        return json.loads(source, object_pairs_hook=_table)
    except json.JSONDecodeError as error:
        raise PolicyError(f"line {error.lineno}: not valid JSON: {error.msg}", SHAPE) from None
    except (ValueError, RecursionError):
        raise PolicyError("nests too deeply, or holds a huge number", SHAPE) from None


def _yaml(source: str) -> Any:
    """Built from the parser's events, so that no tag makes an object and no alias multiplies."""
    import yaml

    stack: list[list[Any]] = [[]]
    try:
        for event in yaml.parse(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.AliasEvent) or len(stack) > MAX_NESTING:
                raise PolicyError(f"has an alias, or nests over {MAX_NESTING} deep", SHAPE)
            if isinstance(event, yaml.ScalarEvent):
                stack[-1].append(None if event.value in ("null", "~") else event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                stack.append([])
            elif isinstance(event, yaml.CollectionEndEvent):
                items, is_list = stack.pop(), isinstance(event, yaml.SequenceEndEvent)
                stack[-1].append(
                    items if is_list else _table(list(zip(items[::2], items[1::2], strict=True)))
                )
    except (yaml.YAMLError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        raise PolicyError((f"line {mark.line + 1}: " if mark else "") + "not valid YAML", SHAPE) from None
    if len(stack[0]) > 1:
        raise PolicyError("holds several YAML documents", SHAPE)
    return stack[0][0] if stack[0] else []
