"""The `runtime` set. It uses only `mcp.sock`, so the tool policy applies to all that it does."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Final, NamedTuple

import trio
from msgspec import Meta, Raw, field

from paddock_agent.client import PaddockError
from paddock_agent.client.gateway import GatewaySession
from paddock_agent.client.mcp_wire import SERVER_ERROR, OnProgress
from paddock_agent.toolsets import search
from paddock_agent.toolsets.calls import BackgroundCalls, CallState
from paddock_agent.toolsets.search import FoundTool
from paddock_agent.toolsets.sessions import SessionPool
from paddock_agent.toolsets.tool import Effect, ServerName, StrictStruct, ToolSpec
from paddock_protocol import rawjson
from paddock_protocol.errors import ToolDenied, Unavailable
from paddock_protocol.hello import ListedServer

# Both stay under 60 s, the shortest time that a harness gives a call.
_YIELD_MS: Final = 30_000
_LISTING_SECONDS: Final = 15
_LONGEST_CAUSE: Final = 500
_LONGEST_ABOUT: Final = 500

_YieldTime = Annotated[
    int, Meta(ge=0, le=86_400_000, description="How long to wait before answering `running`")
]
_CallId = Annotated[str, Meta(description="From an answer whose status was `running`")]


class Runtime:
    def __init__(self, runtime_dir: str | None, nursery: trio.Nursery) -> None:
        self.sessions = SessionPool(runtime_dir, nursery)
        self.calls = BackgroundCalls(nursery)


class _Search(StrictStruct):
    query: Annotated[str, Meta(max_length=500, description="Words for what the tool does")] = ""
    server: ServerName | None = None
    limit: Annotated[int, Meta(ge=1, le=100, description="The most tools to give")] = 20


class _UnavailableServer(StrictStruct):
    server: str
    code: str
    message: str


_Unavailable = Annotated[
    list[_UnavailableServer], Meta(description="Servers that could not be asked")
]


class _Found(StrictStruct):
    tools: list[FoundTool]
    total: Annotated[int, Meta(description="How many tools match, given or not")]
    unavailable: _Unavailable


class _ServerSummary(StrictStruct, kw_only=True):
    name: str
    description: Annotated[str | None, Meta(description="What it says of itself")] = None
    tools: Annotated[int, Meta(description="How many of its tools you may call")]


class _ServerList(StrictStruct):
    servers: list[_ServerSummary]
    unavailable: _Unavailable


class _ServerTools(NamedTuple):
    server: str
    about: str
    tools: list[FoundTool]


class _NewCall(StrictStruct):
    server: ServerName
    tool: Annotated[str, Meta(min_length=1, description="The tool's name")]
    arguments: Annotated[
        Raw,
        Meta(
            description="As the tool's input_schema describes them",
            extra_json_schema={"type": "object"},
        ),
    ] = field(default_factory=lambda: rawjson.EMPTY_OBJECT)
    yield_time_ms: _YieldTime = _YIELD_MS


class _Wait(StrictStruct):
    call_id: _CallId
    yield_time_ms: _YieldTime = _YIELD_MS


class _Cancel(StrictStruct):
    call_id: _CallId


RUNTIME: Final[list[ToolSpec[Runtime]]] = []

_Run = Callable[[Runtime, Any], Awaitable[Any]]


def _tool(effect: Effect, description: str) -> Callable[[_Run], None]:
    """Add a function to `RUNTIME`. Its name and its annotations become the tool's."""

    def add(function: _Run) -> None:
        async def run(runtime: Runtime, arguments: Any) -> Any:
            try:
                return await function(runtime, arguments)
            except PaddockError as error:
                raise PaddockError(error.code, _explain(error), details=error.details) from None

        _, arguments, result = function.__annotations__.values()
        RUNTIME.append(ToolSpec(function.__name__, description, effect, arguments, result, run))

    return add


def _explain(error: PaddockError) -> str:
    """An agent has no `paddock` command, so it is told what it can do itself, or ask for."""
    if error.code == SERVER_ERROR:
        return error.message
    if error.code == ToolDenied.reason and not error.remedy:
        return f"{error.message}; search_tools shows the tools that you may call"
    return error.explain("agent")


@_tool(
    "reads",
    "List this sandbox's MCP servers, and what each is for. "
    "search_tools with a server's name shows its tools.",
)
async def list_servers(runtime: Runtime, _: StrictStruct) -> _ServerList:
    offers, down = await _list_all(runtime)
    servers = [
        _ServerSummary(name=server, description=about[:_LONGEST_ABOUT] or None, tools=len(tools))
        for server, about, tools in offers
    ]
    return _ServerList(servers=servers, unavailable=down)


@_tool(
    "reads",
    "Find tools on this sandbox's MCP servers by name and description, best match first. "
    "Run one with call_tool.",
)
async def search_tools(runtime: Runtime, arguments: _Search) -> _Found:
    down: list[_UnavailableServer] = []
    if arguments.server:
        async with runtime.sessions.session_by_name(arguments.server) as session:
            offers = [await _tools_of(session)]
    else:
        offers, down = await _list_all(runtime)
    tools = [tool for offer in offers for tool in offer.tools]
    matching = search.rank(tools, arguments.query, {o.server: o.about for o in offers})
    return _Found(
        tools=search.fit_in_answer(matching[: arguments.limit]),
        total=len(matching),
        unavailable=down,
    )


async def _list_all(runtime: Runtime) -> tuple[list[_ServerTools], list[_UnavailableServer]]:
    """Ask the servers each time, so that a tool which has just been denied is not shown."""
    offers: list[_ServerTools] = []
    down: list[_UnavailableServer] = []

    async def ask(server: ListedServer) -> None:
        try:
            with trio.fail_after(_LISTING_SECONDS):
                async with runtime.sessions.session(server) as session:
                    offers.append(await _tools_of(session))
        except PaddockError as error:
            cause = _explain(error)[:_LONGEST_CAUSE]
            down.append(_UnavailableServer(server.name, error.code, cause))
        except trio.TooSlowError:
            cause = f"no answer within {_LISTING_SECONDS} s; it may be starting, so ask again"
            down.append(_UnavailableServer(server.name, Unavailable.reason, cause))

    servers = await runtime.sessions.servers()
    async with trio.open_nursery() as nursery:
        for server in servers:
            nursery.start_soon(ask, server)
    return sorted(offers, key=lambda o: o.server), sorted(down, key=lambda entry: entry.server)


async def _tools_of(session: GatewaySession) -> _ServerTools:
    def member(holder: Any, key: str, kind: type) -> Any:
        return holder[key] if isinstance(holder, dict) and type(holder.get(key)) is kind else None

    info = rawjson.get(session.greeting, "serverInfo")
    about = [
        member(info, "title", str) or member(info, "name", str),
        member(info, "description", str),
        rawjson.get_text(session.greeting, "instructions"),
    ]
    tools = [
        FoundTool(
            server=session.name,
            name=tool["name"],
            description=member(tool, "description", str),
            input_schema=member(tool, "inputSchema", dict),
        )
        for tool in await session.list_tools()
    ]
    return _ServerTools(session.name, "\n".join(filter(None, about)), tools)


@_tool(
    "unknown",
    "Call a tool that search_tools found. If it outlasts yield_time_ms, the answer is "
    "`running` with a call_id, and the call goes on: collect it with wait_call.",
)
async def call_tool(runtime: Runtime, call: _NewCall) -> CallState:
    if bytes(call.arguments)[:1] != b"{":
        raise PaddockError("invalid_request", "arguments: must be an object")

    async def perform(on_progress: OnProgress) -> Raw:
        async with runtime.sessions.session_by_name(call.server) as session:
            return await session.call_tool(call.tool, call.arguments, on_progress)

    return await runtime.calls.start(perform, call.yield_time_ms / 1000)


@_tool("reads", "Wait for a running call. Its result is given once.")
async def wait_call(runtime: Runtime, wait: _Wait) -> CallState:
    return await runtime.calls.wait(wait.call_id, wait.yield_time_ms / 1000)


@_tool(
    "destroys",
    "Cancel a running call at its server. A call that has already ended gives its result.",
)
async def cancel_call(runtime: Runtime, cancel: _Cancel) -> CallState:
    return runtime.calls.cancel(cancel.call_id)
