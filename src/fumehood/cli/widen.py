"""`fumehood allow` and `fumehood publish`: more hosts and ports for a sandbox that runs."""

from argparse import ArgumentParser, Namespace

from fumehood.api.sandbox import Sandbox
from fumehood.cli.output import print_json, say
from fumehood.policy.additions import additions
from fumehood.protocols.hosts import split_host_port

NAME_HELP = "a running sandbox's name or ID"


def allow_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("hosts", metavar="HOST[:PORT]", nargs="+", help="default ports: 80, 443")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def allow(args: Namespace) -> int:
    hosts, _ = additions(args.hosts, ())
    with Sandbox.attach(args.name) as box:
        warnings = box.allow(*hosts)
    if args.json:
        print_json({"schema": 1, "id": box.id, "allowed": hosts, "warnings": warnings})
        return 0
    for host in hosts:
        say(
            f"{args.name} may now connect to {host}"
            + ("" if split_host_port(host)[1] else ", ports 80 and 443")
        )
    for warning in warnings:
        say(f"warning: {warning}")
    return 0


def publish_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("ports", metavar="PORT", nargs="+", help="the same inside and on the host's loopback")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def publish(args: Namespace) -> int:
    _, ports = additions((), args.ports)
    with Sandbox.attach(args.name) as box:
        box.publish(*ports)
    if args.json:
        print_json({"schema": 1, "id": box.id, "published": ports})
        return 0
    for port in ports:
        say(f"localhost:{port} now leads to that port of {args.name}, for every user of this machine")
    return 0
