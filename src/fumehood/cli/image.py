"""`image pull`, `image ls` and `image rm`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from fumehood.api.store import Store
from fumehood.cli.output import ProgressLine, print_json, say, table
from fumehood.environment.images import upkeep
from fumehood.errors import PolicyError

SHORT_DIGEST = len("sha256:") + 12
ACTIONS = ("pull", "ls", "rm")


def action(word: str) -> str:
    if word == "prune":
        raise ArgumentTypeError("use `fumehood prune`, which also removes unused images and set-up")
    return word


def image_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=ACTIONS, type=action, help="fetch or refresh images, list them, or remove them")
    add(
        "images",
        metavar="IMAGE",
        nargs="*",
        help="as for --image; rm also takes 6 or more digits of a digest",
    )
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
    if args.action == "ls" and not args.json and (size := upkeep.other_size(store.home)):
        say(f"set-up, snapshots and removed images hold {size / 1e6:,.1f} MB more; see `fumehood prune`")
    return 0
