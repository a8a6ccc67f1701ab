"""As much of one of botocore's service models as it takes to read a request. The field names are its own."""

import msgspec


class ModelPart(msgspec.Struct, rename="camel", omit_defaults=True):
    pass


class Member(ModelPart):
    """A use of a shape."""

    shape: str
    location: str = ""  # uri, querystring, header or headers; otherwise it is in the body
    location_name: str = ""
    query_name: str = ""
    flattened: bool = False
    xml_attribute: bool = False


class Shape(ModelPart):
    type: str
    members: dict[str, Member] = {}
    required: list[str] = []
    payload: str = ""  # the member that is the whole body
    member: Member | None = None
    key: Member | None = None
    value: Member | None = None
    location_name: str = ""
    flattened: bool = False
    document: bool = False
    eventstream: bool = False


class Http(ModelPart):
    method: str = "POST"
    request_uri: str = "/"


class Operation(ModelPart):
    http: Http
    input: Member | None = None


class Metadata(ModelPart):
    api_version: str
    endpoint_prefix: str
    protocol: str
    protocols: list[str] = []
    signing_name: str = ""
    target_prefix: str = ""

    def speaks(self, *protocols: str) -> bool:
        return any(protocol in protocols for protocol in self.protocols or [self.protocol])


class Model(ModelPart):
    metadata: Metadata
    operations: dict[str, Operation]
    shapes: dict[str, Shape]

    def input_of(self, operation: str) -> Shape:
        member = self.operations[operation].input
        return self.shapes[member.shape] if member else Shape("structure")

    def name_of(self, member: Member, default: str) -> str:
        """On the wire."""
        return member.location_name or self.shapes[member.shape].location_name or default
