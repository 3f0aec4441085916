"""What the clients of `mcp.sock` share that does no I/O."""

from collections import deque
from collections.abc import Callable
from typing import Any, Final

import msgspec
from msgspec import Raw

from paddock_agent import runtime
from paddock_agent.client.errors import NO_REPLY, UNEXPECTED_REPLY, PaddockError, own_error
from paddock_protocol import __version__, jsonrpc, limits, rawjson
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal, RpcError
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_protocol.hello import Hello, Welcome
from paddock_protocol.jsonrpc import Notification, Reply, Request
from paddock_protocol.remedies import Remedy

SERVER_ERROR: Final = "mcp_server_error"
INITIALIZE_PARAMS: Final = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "paddock", "version": __version__},
}

OnProgress = Callable[[dict[str, Any]], None]

_REFUSALS: Final = [(kind.number, kind.reason) for kind in Refusal.__subclasses__()]


class ReceivedLines:
    """The daemon's lines that have arrived and have not been taken yet."""

    def __init__(self) -> None:
        # The daemon's envelope may make a message of the largest size a little longer.
        self._splitter = LineSplitter(limits.MESSAGE_BYTES + limits.MIB)
        self._lines: deque[bytes | Dropped] = deque()

    def feed(self, chunk: bytes | bytearray) -> None:
        """An empty chunk is the end of the connection."""
        if not chunk:
            raise own_error(NO_REPLY, "Paddock closed the connection", Remedy("read_daemon_log"))
        self._lines.extend(self._splitter.feed(bytes(chunk)))

    def take(self) -> bytes | None:
        line = self._lines.popleft() if self._lines else None
        if isinstance(line, Dropped):
            raise PaddockError(NO_REPLY, "cannot read Paddock's reply: it is too long")
        return line


class ToolPages:
    """Collects a listing. `params` asks for its next page, and is None after the last."""

    def __init__(self) -> None:
        self.tools: list[dict[str, Any]] = []
        self.params: dict[str, str] | None = {}
        self._cursors: set[str | None] = set()

    def add(self, result: Raw) -> None:
        page = rawjson.members_or_none(result)
        self.tools += rawjson.get(page, "tools", rawjson.ANY_NUMBER) or []
        cursor = rawjson.get_text(page, "nextCursor")
        self.params = {"cursor": cursor} if cursor and cursor not in self._cursors else None
        self._cursors.add(cursor)


def hello_to(server: str, *, follow: bool = False) -> Hello:
    """Asks for a session with a server, given by name or id, from the current folder."""
    cwd = runtime.project_folder()
    return Hello(runtime.HELLO_VERSION, server, follow=follow, cwd=cwd, inode=runtime.inode_of(cwd))


def read_welcome(line: bytes) -> Welcome:
    welcome = msgspec.json.decode(line, type=Welcome)
    if welcome.error:
        raise _failure(welcome.error)
    return welcome


def read_message(line: bytes) -> jsonrpc.Message:
    try:
        return jsonrpc.parse(line)
    except jsonrpc.Malformed as error:
        raise PaddockError(UNEXPECTED_REPLY, f"cannot read Paddock's reply: {error}") from None


def result_of(reply: Reply) -> Raw:
    if reply.error:
        raise _failure(rawjson.load(reply.error))
    return reply.result


def progress_in(notice: Notification) -> dict[str, Any]:
    return {key: rawjson.get(notice.params, key) for key in notice.params}


def cancellation(request_id: int) -> bytes:
    return jsonrpc.encode_notification("notifications/cancelled", {"requestId": request_id})


def answer_to(request: Request) -> bytes:
    if request.method == "ping":
        return jsonrpc.encode_response(request.id, Reply.of({}))
    refusal = RpcError(METHOD_NOT_FOUND, "this client answers no requests")
    return jsonrpc.encode_error(request.id, refusal)


def _failure(error: Any) -> PaddockError:
    details = error if isinstance(error, dict) else {}
    message = str(details.get("message", error))
    data = details.get("data")
    if isinstance(data, dict) and (details.get("code"), data.get("code")) in _REFUSALS:
        return PaddockError(data.pop("code"), message, details=data)
    return PaddockError(SERVER_ERROR, message, details=details)
