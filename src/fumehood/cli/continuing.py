"""`--continue`, for the commands that share `run`'s options."""

from argparse import Namespace

from fumehood.api import continuing
from fumehood.api.naming import current_folder
from fumehood.errors import PolicyError
from fumehood.evidence.state import state_folder


def follow_earlier_run(args: Namespace) -> None:
    """Fills in the run's whole ID, and the mode and the workspace that it implies."""
    if args.mode not in (None, "staged"):
        raise PolicyError(f"--continue cannot go with --mode {args.mode}", "leave --mode out: it is staged")
    state = state_folder()
    if args.workspace == ".":
        args.continues = continuing.find(state, args.continues, current_folder())
        args.workspace = continuing.workspace_of(state, args.continues)
    args.mode = "staged"
