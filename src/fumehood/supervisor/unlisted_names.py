"""Synthetic addresses for the names that only a person's answer can allow.

The workload can make up any number of these. So they have a range of their own, in which the least recently
used are forgotten, and cannot use up the addresses of allowed names.
"""

import _socket

FIRST = int.from_bytes(_socket.inet_aton("198.19.0.1"))
SIZE = 65_534  # an address is given again only after this many other names
MAX_KEPT = 8192


class UnlistedNames:
    def __init__(self) -> None:
        self.addresses: dict[str, str] = {}  # the most recently used is last
        self.names: dict[str, str] = {}
        self.given = 0

    def address_of(self, name: str) -> bytes:
        address = self.addresses.pop(name, None) or self.next_address()
        self.addresses[name], self.names[address] = address, name
        if len(self.addresses) > MAX_KEPT:
            del self.names[self.addresses.pop(next(iter(self.addresses)))]
        return _socket.inet_aton(address)

    def name_at(self, address: str) -> str | None:
        if name := self.names.get(address):
            self.address_of(name)
        return name

    def next_address(self) -> str:
        while True:
            address = _socket.inet_ntoa((FIRST + self.given % SIZE).to_bytes(4))
            self.given += 1
            if address not in self.names:
                return address
