"""Goes through the kinds of thing that can be withheld, and words what it finds."""

from collections.abc import Iterator

from fumehood.api.hints import Excerpt, Hints, paths
from fumehood.api.hints.arguments import Arguments, arguments_of
from fumehood.api.hints.clues import clues_in, lines_of
from fumehood.api.hints.differences import differences
from fumehood.api.hints.failure import Failure, Hint
from fumehood.api.hints.privileges import missing_privileges
from fumehood.api.hints.programs import foreign_programs, missing_libraries, missing_programs
from fumehood.api.hints.variables import missing_variables, named_variables
from fumehood.ipc.messages import Execute
from fumehood.model import Result, plain

MAX_HINTS = 5


def search(hints: Hints, result: Result, request: Execute, output: Excerpt) -> Iterator[str]:
    failure = Failure(hints, request, result.sandbox_id, result.exit_code)
    denied = {denial.resource for denial in result.denials}
    said: set[str] = set()
    for hint in _found(failure, request, output):
        if not result.exit_code:
            if hint.fact in hints.told:
                continue
            hints.told.add(hint.fact)
        # With --watch a denial has said it already, but with no caution.
        if (hint.path or hint.fact) not in said and (hint.caution or hint.path not in denied):
            said.add(hint.path or hint.fact)
            caution = f"; caution: {hint.caution}" if hint.caution else ""
            yield plain(f"{hint.fact}{caution}; remedy: {hint.remedy}")
            if len(said) == MAX_HINTS:
                return


def _found(failure: Failure, request: Execute, output: Excerpt) -> Iterator[Hint]:
    printed, errors = lines_of(output.of(1)), lines_of(output.of(2))
    if request.window or request.merge_stderr:
        printed, errors = [], printed
    arguments = arguments_of(request.argv)
    if failure.exit_code:
        yield from _causes(failure, request, arguments, printed, errors)
    if not failure.blind:
        yield from named_variables(failure, request.argv)
    yield from differences(failure, arguments, errors + printed)


def _causes(
    failure: Failure, request: Execute, arguments: Arguments, printed: list[str], errors: list[str]
) -> Iterator[Hint]:
    clues = clues_in(errors, printed)
    yield from missing_privileges(errors)
    if not failure.blind:
        yield from missing_programs(failure, errors, is_shown=not request.capture)
        yield from foreign_programs(failure, arguments.programs)
        yield from paths.closed_descriptors(request.argv, errors)
    yield from paths.from_clues(failure, clues, arguments)
    yield from paths.from_arguments(failure, clues, arguments, "\n".join(errors or printed))
    if not failure.blind:
        yield from missing_libraries(failure, errors + printed)
        # Test runners report on standard output.
        yield from missing_variables(failure, errors + [line for line in printed if "Error" in line])
