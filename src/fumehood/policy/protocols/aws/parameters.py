"""Refuses a `params.NAME` that none of a rule's operations has, by botocore's models."""

from collections.abc import Iterable, Iterator

from fumehood.errors import PolicyError
from fumehood.policy.protocols.aws.models import Model, Shape, is_installed, list_folders, model_of
from fumehood.policy.protocols.aws.names import check_allowed
from fumehood.policy.reader import did_you_mean, shown
from fumehood.policy.rule_types import Rule, covers

COMMON = ("s3", "ec2", "iam", "dynamodb", "lambda")  # read first, since reading all takes a second


def check_names(rule: Rule) -> None:
    for pattern in rule.action if rule.effect == "allow" else ():
        check_allowed(pattern)
    for name, condition in rule.when.items():
        if name.startswith("params."):
            check_parameter(name, rule.action, any_case=rule.effect != "allow" or condition.present is False)
    for name in rule.only or ():
        if name.startswith("params."):
            check_parameter(name, rule.action)


def check_parameter(name: str, patterns: Iterable[str], any_case: bool = False) -> None:
    """With `any_case`, the name is in a condition that matches however it is capitalized."""
    if not is_installed():
        return  # then no aws service can start
    path = name.removesuffix(".*").split(".")[1:]
    deepest, choices = 0, set[str]()
    for model, fields in _operations(tuple(patterns)):
        depth, there = _follow(model, fields, path, any_case)
        if depth == len(path):
            return
        if depth > deepest:
            deepest, choices = depth, set()
        if depth == deepest:
            choices.update(there)
    before, after = ".".join(["params", *path[:deepest], ""]), ".".join(["", *path[deepest + 1 :]])
    hint = did_you_mean(path[deepest], sorted(choices), before, after)
    remedy = "use boto3's name, with no index for a list; an uploaded body is no parameter"
    raise PolicyError(
        f"its operations have no parameter {shown(name)}{hint}", f"{remedy}; if it is new, upgrade botocore"
    )


def _operations(patterns: tuple[str, ...]) -> Iterator[tuple[Model, dict[str, Shape]]]:
    for service in sorted(list_folders(), key=lambda name: (name not in COMMON, name)):
        start = f"aws:{service}:"
        if not any(pattern.startswith(start) or covers(pattern, start) for pattern in patterns):
            continue
        model = model_of(service)
        for operation in model.operations:
            if any(covers(pattern, start + operation) for pattern in patterns):
                fields = model.parameters(operation)
                if start + operation == "aws:s3:DeleteObject":  # each key of a batch is decided as one
                    batch = model.parameters("DeleteObjects")
                    fields |= model.fields(model.fields(batch.pop("Delete"))["Objects"]) | batch
                yield model, fields


def _follow(model: Model, fields: dict[str, Shape], path: list[str], any_case: bool) -> tuple[int, list[str]]:
    """How many parts of the path exist, and the names that could have come next."""
    for depth, part in enumerate(path):
        found = [name for name in fields if name == part or (any_case and name.lower() == part.lower())]
        if not found:
            return depth, list(fields)
        shape = model.item(fields[found[0]])
        if shape.document or shape.value:  # the caller chooses these keys, and they may hold dots
            break
        fields = model.fields(shape)
    return len(path), []
