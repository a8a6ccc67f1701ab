"""One sandbox as three MCP tools. A model writes the arguments, so none of them can widen the policy."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from msgspec import Meta

import fumehood
from fumehood.api.async_sandbox import AsyncSandbox
from fumehood.errors import DeniedError, FileError, FumehoodError, SetupError
from fumehood.integrations import feedback
from fumehood.integrations.feedback import DEFAULT_TIMEOUT
from fumehood.model import Result, format_duration
from fumehood.policy import Policy
from fumehood.policy.units import MAX_DURATION

MAX_CALLS = 16  # at once; each may hold `limits.output` twice over
MAX_OUTPUT = 16 << 10  # bytes of each stream: the answer has to fit a model's context
MAX_PAGE = 32 << 10  # bytes of a file, for the same reason
MAX_COMMAND = 30_000  # characters: at four bytes each, within what the kernel takes as one argument
MAX_CONTENT = 16 << 20  # characters

Path = Annotated[str, Meta(min_length=1, max_length=4096, description="Relative to the workspace.")]
Content = Annotated[str, Meta(max_length=MAX_CONTENT)]


class RunCommand(msgspec.Struct, forbid_unknown_fields=True):
    """Run a command with /bin/sh in the sandbox, and get its exit code and output. Each call is a new shell,
    but files and background processes last. Long output is cut to its start and end."""

    command: Annotated[str, Meta(min_length=1, max_length=MAX_COMMAND)]
    timeout: Annotated[float, Meta(ge=0.001, le=MAX_DURATION, description="In seconds.")] | None = None
    cwd: Path | None = None
    input: Annotated[Content, Meta(description="The command's standard input.")] | None = None


class ReadFile(msgspec.Struct, forbid_unknown_fields=True):
    """Read a UTF-8 text file in the sandbox. A long file comes in parts; each gives the next offset."""

    path: Path
    offset: Annotated[int, Meta(ge=0, le=1 << 50, description="The byte to start at.")] = 0


class WriteFile(msgspec.Struct, forbid_unknown_fields=True):
    """Create or replace a text file in the sandbox, and the folders on the way to it."""

    path: Path
    content: Content


ToolCall = RunCommand | ReadFile | WriteFile
TOOLS: dict[str, type[ToolCall]] = {"run": RunCommand, "read_file": ReadFile, "write_file": WriteFile}


def describe(name: str) -> types.Tool:
    (schema,) = msgspec.json.schema(TOOLS[name])["$defs"].values()
    del schema["title"]
    return types.Tool(
        name=name,
        description=" ".join(schema.pop("description").split()),
        input_schema=schema,
        annotations=types.ToolAnnotations(read_only_hint=name == "read_file"),
    )


def answer(*parts: str, failed: bool = False) -> types.CallToolResult:
    blocks: list[types.ContentBlock] = [types.TextContent(type="text", text=part) for part in parts]
    return types.CallToolResult(content=blocks, is_error=failed)


def clip(output: bytes) -> str:
    """The start and the end, where errors usually are."""
    if (over := len(output) - MAX_OUTPUT) > 0:
        gap = f"\n[{over} bytes left out. {feedback.UNCUT}]\n"
        output = output[: MAX_OUTPUT // 2] + gap.encode() + output[-MAX_OUTPUT // 2 :]
    return output.decode(errors="replace").removesuffix("\n")


class SandboxTools:
    def __init__(self, box: AsyncSandbox, policy: Policy, tell_user: Callable[[Result], None]) -> None:
        self.box = box
        self.ceiling = policy.limits.timeout
        self.tell_user = tell_user
        self.calls = 0

    def instructions(self) -> str:
        if self.ceiling:
            time = f"A command may take {format_duration(self.ceiling)} at most."
        else:
            time = f"A command is killed after {format_duration(DEFAULT_TIMEOUT)}, unless you set `timeout`."
        return (
            f"These tools share one Linux sandbox, whose workspace is {self.box.workspace}. Only the files "
            f"and hosts that the user granted exist there, and you cannot change that. "
            f"{feedback.STATUS} {time}"
        )

    async def list(self, _context: object, _params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[describe(name) for name in TOOLS])

    async def call(self, _context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in TOOLS:
            message = f"No such tool: {feedback.one_line(params.name)}. Use one of {', '.join(TOOLS)}."
            raise MCPError(types.INVALID_PARAMS, message)
        if self.calls >= MAX_CALLS:
            return answer(f"{MAX_CALLS} calls are running already. Wait for one to end.", failed=True)
        self.calls += 1
        try:
            return await self.perform(msgspec.convert(params.arguments or {}, TOOLS[params.name]))
        except msgspec.ValidationError as error:
            problem = f"Wrong arguments: {feedback.one_line(str(error))}. Follow the tool's input schema."
        except DeniedError as error:
            problem = f"Denied: {feedback.one_line(error.message)}\n{feedback.FINAL}"
        except FileError as error:
            problem = (
                f"{feedback.one_line(error.message)}\nCheck the path: only what the user granted exists here."
            )
        except SetupError:  # its words are for the user, and may name host paths
            problem = (
                "The sandbox has ended or cannot take this call. Ask the user to restart this MCP server."
            )
        except FumehoodError as error:
            problem = f"Wrong arguments: {feedback.one_line(error.message)}."
        finally:
            self.calls -= 1
        return answer(problem, failed=True)

    async def perform(self, call: ToolCall) -> types.CallToolResult:
        if isinstance(call, RunCommand):
            return await self.run(call)
        if isinstance(call, ReadFile):
            return await self.read(call)
        content = call.content.encode()
        await self.box.write_file(call.path, content)
        return answer(f"Wrote {len(content)} bytes to {feedback.one_line(call.path)}.")

    async def run(self, call: RunCommand) -> types.CallToolResult:
        timeout = feedback.command_timeout(call.timeout, self.ceiling)
        result = await self.box.run(call.command, timeout=timeout, input=call.input, cwd=call.cwd)
        self.tell_user(result)
        # Ours come first: all that follows the first label is the workload's, whatever it looks like.
        lines = [f"Exit code {result.exit_code}.", feedback.explain(result)]
        if result.status == "timeout" and timeout < (call.timeout or 0):
            lines.append(f"The user's policy allows no timeout over {format_duration(timeout)}.")
        for name, output in (("stdout", result.stdout_bytes), ("stderr", result.stderr_bytes)):
            lines += [f"[{name}]", clip(output)] if output else []
        return answer("\n".join(filter(None, lines)), failed=result.exit_code != 0)

    async def read(self, call: ReadFile) -> types.CallToolResult:
        data = await self.box.read_file(call.path, offset=call.offset, size=MAX_PAGE + 1)
        more = len(data) > MAX_PAGE
        if b"\0" in data:
            return answer("This is not text. Use `run`, with `od` or `base64`.", failed=True)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data[:MAX_PAGE], final=not more)
        if not more:
            return answer(text or f"[Nothing at offset {call.offset}: the file has ended.]")
        end = call.offset + MAX_PAGE - len(decoder.getstate()[0])  # a split character starts the next part
        return answer(text, f"[The file goes on. For more, read again with offset={end}.]")


async def serve(box: AsyncSandbox, policy: Policy, tell_user: Callable[[Result], None]) -> None:
    """Answers on standard input and output until the client hangs up.

    `tell_user` gets each result, for the remedies and warnings that the model does not see.
    """
    tools = SandboxTools(box, policy, tell_user)
    server: Server[Any] = Server(
        "fumehood",
        version=fumehood.__version__,
        instructions=tools.instructions(),
        on_list_tools=tools.list,
        on_call_tool=tools.call,
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
