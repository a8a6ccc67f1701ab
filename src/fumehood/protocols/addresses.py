"""Which IP addresses are public."""

import ipaddress

# Our own table, since what ipaddress calls global differs between versions of Python.
NOT_PUBLIC = [
    ipaddress.ip_network(network)
    for networks in (
        "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16",  # this host, and its link
        "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10",  # private, and carriers' NAT
        "192.0.0.0/24 192.88.99.0/24 198.18.0.0/15 224.0.0.0/3 2001::/23",  # special uses, and multicast
        "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20",  # documentation
        "168.63.129.16/32",  # Azure's platform services, which only look public
        "::/3 4000::/2 8000::/1",  # all of IPv6 but global unicast
    )
    for network in networks.split()
]
NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[12:]) if address in NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return not any(address in network for network in NOT_PUBLIC)
