"""`image pull`, `image ls` and `image rm`."""

from argparse import ArgumentParser, Namespace

from fumehood.api.store import Store
from fumehood.cli.output import ProgressLine, print_json, say, table
from fumehood.errors import PolicyError

SHORT_DIGEST = len("sha256:") + 12


def image_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("pull", "ls", "rm"), help="fetch or refresh images, list them, or remove them")
    add("images", metavar="IMAGE", nargs="*", help="as for --image; rm also takes the start of a digest")
    add("--json", action="store_true", help="print a JSON list")
    # Or before Python 3.12 the images could not follow --json.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]


def image(args: Namespace) -> int:
    if (args.action == "ls") == bool(args.images):
        problem = "takes no image" if args.images else "needs an image"
        raise PolicyError(f"`image {args.action}` {problem}", "see `fumehood image --help`")
    store = Store()
    found = store.images() if args.action == "ls" else []
    for reference in args.images:
        if args.action == "pull":
            found.append(pulled := store.pull_image(reference, on_progress=ProgressLine()))
            say(f"{pulled['name']} is {pulled['digest']}")
        else:
            for removed in store.remove_image(reference):
                found.append(removed)
                say(f"removed {removed['name']}")
    if args.json:
        print_json(found)
    elif args.action == "ls" and found:
        table(
            ("IMAGE", "DIGEST", "SIZE", "LAST USED (UTC)"),
            (
                (
                    row["name"],
                    row["digest"][:SHORT_DIGEST],
                    f"{row['size'] / 1e6:,.1f} MB",
                    row["used"][:19].replace("T", " "),
                )
                for row in found
            ),
        )
    elif args.action == "ls":
        say("no images yet")
    return 0
