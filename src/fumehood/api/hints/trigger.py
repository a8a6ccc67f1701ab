"""Decides whether a result is searched for hints. The search is loaded only then."""

from contextlib import suppress

from fumehood.api.hints.context import Context, Excerpt
from fumehood.api.hints.signs import has_signs
from fumehood.ipc.messages import Execute
from fumehood.model import Result


def hints_for(context: Context, result: Result, request: Execute, output: Excerpt) -> list[str]:
    hints: list[str] = []
    if result.status in ("exited", "signaled") and (
        result.exit_code
        or has_signs(request.argv, output.of(1) + output.of(2), context.environ, context.plan.env)
    ):
        with suppress(Exception):  # a fault in the search must not cost the caller its result
            from fumehood.api.hints.search import search

            hints.extend(search(context, result, request, output))
    return hints
