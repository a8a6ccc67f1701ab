"""The DNS parser: a confined process that reads one sandbox's queries, and writes the replies to choose from.

It is apart from the front because a sandbox with no gateway needs it too. Standard library only.
"""

import marshal

from fumehood.ipc import part, wire
from fumehood.protocols import dns


def preload() -> None:
    pass


def main(own: part.Part) -> None:
    own.confine(b"fumehood-dns", part.RULES)
    own.report()
    while True:
        packets = marshal.loads(own.reader.receive()[0])
        wire.send(own.sock, wire.pack(*(field for packet in packets for field in read(packet))))


def read(packet: bytes) -> tuple[str, str, str, int]:
    """The name, the reply if it is unknown, the reply if it is known, and whether an address ends that."""
    try:
        query = dns.parse(packet)
    except ValueError:
        return "", (dns.reject(packet) or b"").hex(), "", False
    found = dns.answer(query, dns.NO_ERROR, bytes(4))
    found = found[:-4] if query.wants_address else found
    return query.name, dns.answer(query, dns.NO_SUCH_NAME).hex(), found.hex(), query.wants_address
