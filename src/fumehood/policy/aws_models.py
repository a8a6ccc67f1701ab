"""botocore's service models, read as files: importing botocore takes a fifth of a second."""

import os
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from fumehood.policy.aws_hosts import data_folder, read_data


class Use(msgspec.Struct, gc=False):
    shape: str


class Shape(msgspec.Struct, gc=False):
    type: str
    members: dict[str, Use] = {}
    required: tuple[str, ...] = ()
    payload: str = ""  # the member that is the whole body
    member: Use | None = None  # of a list
    value: Use | None = None  # of a map
    enum: tuple[str, ...] = ()
    document: bool = False
    sensitive: bool = False

    def uses(self) -> Iterator[Use]:
        return filter(None, (*self.members.values(), self.member, self.value))


class Operation(msgspec.Struct, gc=False):
    input: Use | None = None
    output: Use | None = None


class Model(msgspec.Struct):
    operations: dict[str, Operation] = {}
    shapes: dict[str, Shape] = {}

    def parameters(self, operation: str) -> dict[str, Shape]:
        """Those that rules see, so without an uploaded body."""
        use = self.operations.get(operation, Operation()).input
        shape = self.shapes[use.shape] if use else Shape("structure")
        found = self.fields(shape)
        if shape.payload and found[shape.payload].type == "blob":
            del found[shape.payload]
        return found

    def fields(self, shape: Shape) -> dict[str, Shape]:
        """Of a structure, or of the items in a list of them."""
        return {name: self.shapes[use.shape] for name, use in self.item(shape).members.items()}

    def item(self, shape: Shape) -> Shape:
        while shape.member:
            shape = self.shapes[shape.member.shape]
        return shape


@lru_cache(maxsize=64)  # a rule on aws:* may have all of them read
def model_of(service: str) -> Model:
    """Empty for a service that botocore does not know."""
    folder = os.path.join(data_folder(), service)
    if not os.path.isdir(folder):
        return Model()
    path = os.path.join(folder, max(os.listdir(folder)), "service-2.json")
    return msgspec.json.decode(read_data(path), type=Model)
