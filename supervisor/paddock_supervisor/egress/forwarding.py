"""Carries one HTTP request to its host, and the reply back.

Both bodies stream, side by side, since a host may answer before it has read all. Every message is
framed anew from what the parser made of it, so the host cannot read it otherwise than the proxy.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import trio

from paddock_supervisor.base.http1 import (
    LAST_CHUNK,
    BadMessage,
    Fields,
    RequestHead,
    RequestReader,
    ResponseHead,
    ResponseReader,
    encode_chunk,
    encode_head,
)
from paddock_supervisor.egress.dialing import Line, Unreachable
from paddock_supervisor.egress.requests import Request, end_to_end
from paddock_supervisor.egress.scrubbing import ScrubbedBody, Scrubber
from paddock_supervisor.egress.streams import CONNECTION_LOST, End, join

_SMALL_BODY_BYTES: Final = 64 * 1024


class Forwarding:
    """`scrubber` is for a brokered host. After `run`, the flags tell which ends are of more use."""

    def __init__(
        self,
        client: End,
        requests: RequestReader,
        head: RequestHead,
        line: Line,
        scrubber: Scrubber | None,
    ) -> None:
        self._client = client
        self._requests = requests
        self._head = head
        self._line = line
        self._replies = ResponseReader(line)
        self._scrubber = scrubber
        self._is_sent = False
        self._is_answered = False
        self._is_upgraded = False
        self.keeps_client = False
        self.keeps_line = False

    async def run(self, request: Request) -> None:
        """Raises `Unreachable`, if it fails while the client can still be told."""
        opening, problem = self._opening(request), None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send, opening, nursery.cancel_scope)
            try:
                await self._relay_reply(request.is_upgrade)
            except (BadMessage, ValueError) as error:
                problem = str(error)
            except CONNECTION_LOST:
                pass
            nursery.cancel_scope.cancel()
        if problem and not self._is_answered:
            raise Unreachable(f"cannot use the answer of {request.origin.destination}: {problem}")
        if self._is_upgraded:
            self._client.put_back(self._requests.take_unread())
            self._line.put_back(self._replies.take_unread())
            await join(self._client, self._line)

    def _opening(self, request: Request) -> bytes:
        target, fields = request.target, request.fields
        if (for_proxy := self._line.proxy_fields) is not None:
            # That proxy dials what the URL says, and the Host header may leave the port out.
            authority = str(request.origin.destination).removesuffix(":80").encode()
            target, fields = b"http://" + authority + target, fields + for_proxy
        try:
            return encode_head(b"%b %b HTTP/1.1" % (self._head.method.encode(), target), fields)
        except ValueError:
            raise Unreachable("a brokered value holds a line break, so it fits no header") from None

    async def _send(self, opening: bytes, whole: trio.CancelScope) -> None:
        requests = self._requests
        frame = encode_chunk if self._head.chunked else bytes
        # A host that stops reading may have answered all the same, so that ends nothing.
        with suppress(*CONNECTION_LOST):
            with suppress(BadMessage):
                await self._line.send_all(opening + frame(requests.read_buffered()))
                while piece := await requests.read_some():
                    await self._line.send_all(frame(piece))
                if self._head.chunked:
                    await self._line.send_all(LAST_CHUNK)
                self._is_sent = True
                await requests.wait_for_hangup()
            whole.cancel()

    async def _relay_reply(self, may_upgrade: bool) -> None:
        # If the host hangs up instead, so do we: the client knows whether it may try again.
        while reply := await self._replies.next_head(self._head.method):
            if reply.status >= 200:
                return await self._relay_final(reply)
            if reply.status == 101:
                if not may_upgrade:
                    raise BadMessage("it switched protocols unasked")
                await self._client.send_all(self._encode(reply, reply.fields))
                self._is_upgraded = True
                break
            if self._head.version == "1.1":
                await self._client.send_all(self._encode(reply, end_to_end(reply)))
        return None

    async def _relay_final(self, reply: ResponseHead) -> None:
        fields, length, body, first = end_to_end(reply), reply.length, None, b""
        if self._scrubber and length != 0:
            encoding = reply.headers.get("content-encoding", "").lower()
            body = ScrubbedBody(self._scrubber, encoding)
            fields = end_to_end(reply, b"content-encoding")
            if length and length <= _SMALL_BODY_BYTES and not encoding:
                first = self._scrubber.whole(await self._read_whole())
                length = len(first)
            else:
                length = None
        is_chunked = length is None and self._head.version == "1.1"
        keeps_client = self._head.keep_alive and (is_chunked or length is not None)
        keeps_client = keeps_client and not self._requests.within_body
        if is_chunked:
            fields.append((b"Transfer-Encoding", b"chunked"))
        elif length:
            fields.append((b"Content-Length", b"%d" % length))
        elif length == 0 and (stated := reply.headers.get("content-length")):
            # The answer to HEAD states the length of a body that it does not have.
            fields.append((b"Content-Length", stated.encode()))
        elif length == 0 and self._head.method != "HEAD" and reply.status not in (204, 304):
            fields.append((b"Content-Length", b"0"))
        fields.append((b"Connection", b"keep-alive" if keeps_client else b"close"))

        opening = self._encode(reply, fields)
        self._is_answered = True
        await self._client.send_all(opening + first)
        await self._relay_body(body, is_chunked)
        self.keeps_client = keeps_client
        self.keeps_line = self._is_sent and reply.keep_alive and not self._replies.has_unread

    async def _relay_body(self, body: ScrubbedBody | None, is_chunked: bool) -> None:
        async def send(pieces: Iterable[bytes]) -> None:
            for piece in filter(None, pieces):
                await self._client.send_all(encode_chunk(piece) if is_chunked else piece)

        while piece := await self._replies.read_some():
            await send(body.feed(piece) if body else [piece])
        if body:
            await send([body.finish()])
        if is_chunked:
            await self._client.send_all(LAST_CHUNK)

    async def _read_whole(self) -> bytes:
        pieces = []
        while piece := await self._replies.read_some():
            pieces.append(piece)
        return b"".join(pieces)

    def _encode(self, reply: ResponseHead, fields: Fields) -> bytes:
        head = encode_head(b"HTTP/1.1 %d %b" % (reply.status, reply.reason), fields)
        return self._scrubber.whole(head) if self._scrubber else head
