"""What a connection and its transport expect of each other."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import trio
from msgspec import Struct

from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.process import ServerProcess


class SessionExpired(Unavailable):
    """The server no longer knows our session, and has refused the request without running it."""


class Rejected(Unavailable):
    """The server refused a request with a 4xx status, and no JSON-RPC answer.

    During a handshake this is a reason to try the other era.
    """


class Outgoing(Struct, frozen=True):
    """One message for the server. `request_id` is set if it is a request of ours.

    Requests with the same `sender`, which is a harness's session, must leave in the order given.
    """

    data: bytes
    method: str | None = None
    request_id: int | None = None
    headers: Mapping[str, str] | None = None
    sender: object = None


class Receiver(Protocol):
    """The callbacks of a transport, which `Router` implements. No method blocks or raises."""

    def receive(self, data: bytes, stream_id: int | None = None) -> None:
        """Handle a message, unparsed. `stream_id` names the request on whose stream it came."""

    def receive_dropped(self, head: bytes, tail: bytes, failure: Refusal) -> None:
        """Fail the request that a message answers, of which only the two ends were kept."""

    def fail(self, request_id: int, failure: Refusal, *, unsent: bool = False) -> None:
        """Fail a request that will get no answer. Does nothing if it has been answered.

        `unsent` means that the server has certainly not acted on it.
        """

    def answer(self, request_id: int, reply: Reply) -> None:
        """Answer a request with a reply that does not have its id."""

    def awaits(self, request_id: int) -> bool:
        """Whether the request is still unanswered, and its answer still wanted."""

    def close(self, failure: Refusal) -> None:
        """Fail all calls now, where the link is lost and `run` needs time to clean up."""


class Transport(Protocol):
    @property
    def budget(self) -> Budget:
        """The memory budget for this server's messages."""

    @property
    def process(self) -> ServerProcess | None:
        """The process at the other end, while there is one."""

    @property
    def takes_at_once(self) -> bool:
        """Whether a request needs no wait for room, and there is no session that could expire."""

    def start_deadline(self, began: float, timeout: float) -> float:
        """When a wait for the server to be ready gives up. An install moves this later."""

    def explain(self, failure: Refusal) -> Refusal:
        """The failure, with whatever else may explain it, such as the end of a stderr."""

    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        """Carry messages until cancelled. Raises a `Refusal` if the link fails or is lost.

        Cancellation sends nothing more to the server.
        """

    async def wait_for_room(self) -> None:
        """Hold a request back, still unencoded, while the server is behind with reading."""

    def send(self, message: Outgoing) -> None:
        """Queue a message without blocking. Raises `LimitExceeded` if there is no room.

        An `initialize` begins a new session with the server.
        """

    def abandon(self, request_id: int) -> bool:
        """Stop waiting for a request's answer. Returns True if the request was never sent."""

    async def finish_handshake(self) -> None:
        """End a legacy handshake: return when the server is ready for calls and can reach us."""

    def take_back(self, request_ids: Sequence[int]) -> Sequence[int]:
        """Drop those of the requests that the server has not read, and return their ids."""

    def halt(self, *, at_once: bool) -> None:
        """Keep the server from beginning calls that it has read, if the transport can.

        Unless `at_once`, it gets a moment to end by itself, and `shut_down` waits for the end.
        """

    async def shut_down(self) -> None:
        """Deliver the queued notifications and end the session. The caller bounds the time."""


class Credentials(Protocol):
    """What a remote transport authenticates with."""

    async def headers(self) -> Mapping[str, str]:
        """The secret headers of the next request. May raise a `Refusal`."""

    async def challenged(self, status: int, challenge: str, sent: Mapping[str, str]) -> bool:
        """Handle a 401 or 403 and its `WWW-Authenticate`; `sent` came from `headers`.

        Returns True if the request is worth sending once more. May raise a `Refusal`.
        """
