"""Answers a server's `roots/list` where no harness can: from its folder, or from an earlier answer.

Theory of operation. A process that follows a project has that folder as its one root, and the
daemon answers for it in either era. The capability is not declared to a server whose arguments name
a folder, because a file server would then drop the folders that it was given and take the root.

A connection that is one session's own gets its harness's roots. That needs help only between a
legacy server, which asks as it starts, and a modern harness, which can be asked only in reply to a
call. The server is told the folder at first. The harness is asked before its first call goes out,
and if it names other roots, the server is told that they have changed.
"""

import os
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Final, Protocol
from urllib.parse import quote

import trio
from msgspec import Raw, structs

from paddock_protocol import eras, rawjson
from paddock_protocol.eras import McpClient
from paddock_protocol.errors import Refusal
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.upstream.calls import Call, Question
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.handshake import HandshakeOptions

LIST_ROOTS: Final = "roots/list"

_KEY: Final = "paddock-roots"
ASK_HARNESS: Final = Reply.of(
    {"resultType": "input_required", "inputRequests": {_KEY: {"method": LIST_ROOTS, "params": {}}}}
)

_PING_SECONDS: Final = 1.0
# No message says that a server has applied its roots. A file server first checks that they exist.
_APPLY_SECONDS: Final = 0.1
_LONGEST_SEARCHED: Final = 1024 * 1024
_MOST_KEYS: Final = 16


class Sender(Protocol):
    def start(self, method: str, params: Members) -> Call: ...

    def notify(self, method: str, params: Members) -> None: ...


class Roots:
    """The roots of one connection. `is_own` is whether the daemon answers in place of a harness.

    `awaits_harness` is true from the server's first question until a modern harness has answered.
    """

    def __init__(self, server: ServerContext, handshake: HandshakeOptions, sender: Sender) -> None:
        self._server = server
        self._handshake = handshake
        self._sender = sender
        from_harness = handshake.private and "roots" in handshake.client.capabilities
        self._is_relayed = from_harness and handshake.client.era == "modern"
        self._result = _roots_of(server.folder) if server.folder else None
        self._held: Question | None = None
        self._was_asked = False
        self._keys: list[str] = []
        self.is_declared = False
        self.is_own = self._result is not None and not from_harness
        self.awaits_harness = False

    async def handshake(self) -> HandshakeOptions:
        """The options for the handshake, with the capability if the daemon declares it."""
        server, handshake = self._server, self._handshake
        if server.folder and server.names_folder and not handshake.private:
            self.is_declared = not await server.names_folder(server.folder)
        if self.is_declared or self._is_relayed:
            return handshake._replace(client=self.with_capability(handshake.client))
        return handshake

    def with_capability(self, client: McpClient) -> McpClient:
        details = rawjson.raw({"listChanged": True} if self._is_relayed else {})
        return structs.replace(client, capabilities={**client.capabilities, "roots": details})

    async def settle(self) -> None:
        """Let a legacy server ask for its roots and apply them, before it gets a request."""
        if self._server.traits.runs_process and (self.is_declared or self._is_relayed):
            await self._ping()
            if self._was_asked:
                await trio.sleep(_APPLY_SECONDS)
                await self._ping()

    def take(self, question: Question) -> bool:
        """Deal with a legacy server's `roots/list` that no call can carry, if that is up to us."""
        if question.method != LIST_ROOTS or not (self.is_own or self._is_relayed):
            return False
        self.awaits_harness |= self._is_relayed and not self._was_asked
        self._was_asked = True
        if self._result is not None:
            question.answer(Reply(self._result))
        else:
            if self._held:
                self._held.refuse("it was asked again")
            self._held = question
        return True

    def learn(self, params: Members) -> bool:
        """Take the harness's roots from a repeated call. False if it has not been asked yet."""
        if "inputResponses" not in params:
            return False
        self.awaits_harness = False
        given = rawjson.members_or_none(params["inputResponses"]).get(_KEY)
        told, self._result = self._result, given.copy() if given else self._result
        if self._held and self._held.is_open:
            self._held.answer(Reply(self._result or rawjson.raw({"roots": []})))
        elif self._result != told:
            self._sender.notify("notifications/roots/list_changed", {})
        return True

    def without_question(self, reply: Reply) -> Members | None:
        """If a modern server's result asks for roots: the result without that request."""
        if len(reply.result) > _LONGEST_SEARCHED or b"inputRequests" not in bytes(reply.result):
            return None
        result = rawjson.members_or_none(reply.result)
        requests = rawjson.members_or_none(result.get("inputRequests"))
        keys = [
            key
            for key, request in requests.items()
            if rawjson.get_text(rawjson.members_or_none(request), "method") == LIST_ROOTS
        ]
        if not keys or not eras.needs_input(result):
            return None
        self._keys = [*dict.fromkeys(keys + self._keys)][:_MOST_KEYS]
        others = {key: request for key, request in requests.items() if key not in keys}
        return {**result, "inputRequests": rawjson.raw(others)}

    def with_answers(self, params: Members) -> Members:
        """Add the roots to a repeated call. A server ignores an answer that it did not ask for."""
        if not self._keys or "inputResponses" not in params:
            return params
        given = rawjson.members_or_none(params["inputResponses"])
        answers = {**given, **dict.fromkeys(self._keys, self._result)}
        return {**params, "inputResponses": rawjson.raw(answers)}

    async def _ping(self) -> None:
        with trio.move_on_after(_PING_SECONDS), suppress(Refusal):
            await self._sender.start("ping", {}).result()


def _roots_of(folder: str) -> Raw:
    name = PurePosixPath(folder).name.encode(errors="replace").decode() or "/"
    return rawjson.raw({"roots": [{"uri": f"file://{quote(os.fsencode(folder))}", "name": name}]})
