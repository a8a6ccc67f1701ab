"""One nftables table, as a netlink batch. In nft's words:

table inet fumehood {
    chain output {
        type nat hook output priority -100
        ip daddr SPARED accept; ip6 daddr SPARED accept
        meta l4proto tcp redirect to :PORT
    }
}
"""

from __future__ import annotations

import struct

from fumehood.kernel.netlink import APPEND, CREATE, attribute, message, nested

_SUBSYSTEM, _BATCH_BEGIN, _BATCH_END = 10, 16, 17
_NEWTABLE, _NEWCHAIN, _NEWRULE = 0, 3, 6
_INET, _IPV4, _IPV6 = 1, 2, 10
_LOCAL_OUT, _PRIORITY_DNAT = 3, -100
_META_NFPROTO, _META_L4PROTO, _TCP = 15, 16, 6
_VERDICT, _REGISTER = 0, 1
_NETWORK_HEADER, _EQUAL, _ACCEPT = 1, 0, 1
_DESTINATION_OFFSET = {_IPV4: 16, _IPV6: 24}
_TABLE, _CHAIN = b"fumehood\0", b"output\0"


def redirect_tcp(port: int, spared_ipv4: list[bytes], spared_ipv6: list[bytes]) -> bytes:
    """Sends every new TCP connection to a local port, unless its destination starts with spared bytes."""
    table = attribute(1, _TABLE)
    hook = nested(4, _number(1, _LOCAL_OUT), _number(2, _PRIORITY_DNAT))
    changes = [
        _change(_NEWTABLE, table),
        _change(_NEWCHAIN, table, attribute(3, _CHAIN), hook, attribute(7, b"nat\0")),
    ]
    accept = _immediate(_VERDICT, nested(2, _number(1, _ACCEPT)))
    for family, prefixes in ((_IPV4, spared_ipv4), (_IPV6, spared_ipv6)):
        changes += [_rule(_meta_is(_META_NFPROTO, family), _goes_to(family, p), accept) for p in prefixes]
    to_port = _immediate(_REGISTER, attribute(1, struct.pack(">H", port)))
    changes.append(_rule(_meta_is(_META_L4PROTO, _TCP), to_port, _step(b"redir", _number(1, _REGISTER))))
    batch = struct.pack(">BBH", 0, 0, _SUBSYSTEM)
    return b"".join([message(_BATCH_BEGIN, 0, batch), *changes, message(_BATCH_END, 0, batch)])


# Attribute numbers are the positions in the enums of linux/netfilter/nf_tables.h.


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack(">i", value))


def _change(kind: int, *attributes: bytes) -> bytes:
    return message(_SUBSYSTEM << 8 | kind, CREATE | APPEND, struct.pack(">BBH", _INET, 0, 0), *attributes)


def _rule(*steps: bytes) -> bytes:
    return _change(_NEWRULE, attribute(1, _TABLE), attribute(2, _CHAIN), nested(4, *steps))


def _step(name: bytes, *attributes: bytes) -> bytes:
    return nested(1, attribute(1, name + b"\0"), nested(2, *attributes))


def _immediate(register: int, data: bytes) -> bytes:
    return _step(b"immediate", _number(1, register), nested(2, data))


def _equals(value: bytes) -> bytes:
    return _step(b"cmp", _number(1, _REGISTER), _number(2, _EQUAL), nested(3, attribute(1, value)))


def _meta_is(key: int, value: int) -> bytes:
    return _step(b"meta", _number(1, _REGISTER), _number(2, key)) + _equals(bytes([value]))


def _goes_to(family: int, prefix: bytes) -> bytes:
    place = _number(2, _NETWORK_HEADER), _number(3, _DESTINATION_OFFSET[family]), _number(4, len(prefix))
    return _step(b"payload", _number(1, _REGISTER), *place) + _equals(prefix)
