"""Reads and encodes HTTP/1.1 messages, for both ends of a connection.

The llhttp parser validates every head and every chunk. It cannot be paused, and does not say
where a message ended, so it is never given a byte past a blank line: only there can a head or a
chunked body end. Whatever follows stays in the buffer, whether it is the next request of a pipeline
or the first bytes of a tunnel. Each head gets a new parser, so nothing of one message carries over.
Only a head that equals the last one, except for its Content-Length, is not parsed again.

A reader holds one read's worth of bytes, and leaves deadlines to its caller. A wait for a
body may be cancelled and begun again. After `BadMessage`, the connection must be closed.
"""

import re
from collections.abc import Iterable
from typing import Final, TypeAlias

import httptools
import trio
from msgspec import Struct, structs

Fields: TypeAlias = list[tuple[bytes, bytes]]

HEAD_BYTES: Final = 64 * 1024
READ_BYTES: Final = 64 * 1024
LAST_CHUNK: Final = b"0\r\n\r\n"
CONTINUE: Final = b"HTTP/1.1 100 Continue\r\n\r\n"

_MAX_FIELDS: Final = 256
_LONG_READ_BYTES: Final = 1024 * 1024
_PIECES_PER_TURN: Final = 32
_LINE_BREAKS: Final = re.compile(rb"[\r\n]+")
_CACHED_HEAD_BYTES: Final = 2048
_LENGTH: Final = re.compile(rb"(?i)\r\ncontent-length: ([0-9]+)")
_DIGITS: Final = re.compile(rb"[0-9]{1,15}")
_CHUNKED_HEAD: Final = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


class BadMessage(Exception):
    """The peer broke the protocol; a server answers with `status`. It never quotes the peer."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


class CutShort(BadMessage):
    def __init__(self) -> None:
        super().__init__("the connection ended within a message")


class Head(Struct):
    """A message's start line and headers. The `on_` methods are the parser's callbacks.

    `fields` are the headers as sent, and `headers` has them by lower-case name with repeats joined.
    `length` is that of the body: None if it is `chunked`, or lasts until the connection ends.
    """

    fields: Fields = []
    headers: dict[str, str] = {}
    version: str = ""
    keep_alive: bool = False
    chunked: bool = False
    length: int | None = 0
    complete: bool = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value := value.rstrip(b" \t")))
        key, text = name.lower().decode(), value.decode("latin-1")
        self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text
        if len(self.fields) > _MAX_FIELDS:
            raise BadMessage(f"there are more than {_MAX_FIELDS} headers", 431)

    def on_headers_complete(self) -> None:
        self.complete = True

    def validate(self, version: str) -> None:
        """Refuse what two readers could frame differently, beyond what llhttp has refused."""
        if version not in ("1.1", "1.0"):
            raise BadMessage("only HTTP/1.1 and HTTP/1.0 are supported", 505)
        self.version = version
        headers = self.headers
        coding, length = headers.get("transfer-encoding"), headers.get("content-length")
        if coding is not None:
            if coding.lower() != "chunked" or length is not None or version == "1.0":
                raise BadMessage("Transfer-Encoding must be chunked alone, in HTTP/1.1")
            self.chunked, self.length = True, None
        elif length is not None:
            if not (length.isdecimal() and len(length) < 20):
                raise BadMessage("Content-Length must be one number")
            self.length = int(length)
        options = headers.get("connection", "").lower()
        self.keep_alive = "close" not in options and (version == "1.1" or "keep-alive" in options)


class RequestHead(Head):
    method: str = ""
    target: bytes = b""

    def on_url(self, part: bytes) -> None:
        self.target += part

    def copy(self) -> "RequestHead":
        return structs.replace(self, fields=self.fields.copy(), headers=self.headers.copy())

    @property
    def expects_continue(self) -> bool:
        return self.version == "1.1" and self.headers.get("expect", "").lower() == "100-continue"


class ResponseHead(Head):
    status: int = 0
    reason: bytes = b""

    def on_status(self, part: bytes) -> None:
        self.reason += part


class _Chunks:
    """Decodes one chunked body. Its extensions and trailers are dropped."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self.complete = False
        self.framing_bytes = 0

    def on_message_complete(self) -> None:
        self.complete = True


class Reader:
    """Reads heads and bodies from `stream`, beginning with the bytes in `received`."""

    def __init__(self, stream: trio.abc.ReceiveStream, received: bytes = b"") -> None:
        self._stream = stream
        self._buffer = received
        self._offset = 0
        self._remaining: int | None = 0
        self._chunked: tuple[httptools.HttpResponseParser, _Chunks] | None = None

    @property
    def within_body(self) -> bool:
        return self._remaining != 0

    @property
    def has_unread(self) -> bool:
        return self._offset < len(self._buffer)

    @property
    def unread_bytes(self) -> int:
        return len(self._buffer) - self._offset

    async def read_some(self) -> bytes:
        """The next piece of the body, decoded. Empty at its end."""
        while self._remaining != 0:
            if self._chunked and self.has_unread:
                await trio.lowlevel.checkpoint()
            is_long = self._remaining is not None and self._remaining > READ_BYTES
            if not (self.has_unread or await self._receive(is_long)):
                if self._remaining or self._chunked:
                    raise CutShort
                self._remaining = 0
            elif piece := self.read_buffered():
                return piece
        return b""

    def read_buffered(self) -> bytes:
        """The next piece of the body, if it has arrived already."""
        if self._chunked:
            return self._decode_chunks(*self._chunked)
        if self._remaining is None:
            return self.take_unread()
        piece = self._take(min(self._offset + self._remaining, len(self._buffer)))
        self._remaining -= len(piece)
        return piece

    def take_unread(self) -> bytes:
        """Take the bytes after the message. After an upgrade, they belong to the new protocol."""
        return self._take(len(self._buffer))

    async def wait_for_hangup(self) -> None:
        """Wait until the peer closes. Up to one read's worth of what it sends meanwhile is kept."""
        while self.unread_bytes < READ_BYTES:
            if not await self._receive():
                return
        await trio.sleep_forever()

    async def _receive(self, is_long: bool = False) -> bool:
        try:
            data = await self._stream.receive_some(_LONG_READ_BYTES if is_long else READ_BYTES)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            if self._remaining is None:
                raise CutShort from None
            return False
        self._buffer, self._offset = self._buffer[self._offset :] + data, 0
        return bool(data)

    def _take(self, end: int) -> bytes:
        piece = self._buffer[self._offset : end]
        self._buffer, self._offset = (self._buffer, end) if end < len(self._buffer) else (b"", 0)
        return piece

    def _take_to_blank_line(self) -> bytes:
        buffer, start = self._buffer, self._offset
        # The blank line may have begun in what was taken before.
        if buffer.startswith((b"\n", b"\r\n"), start):
            return self._take(buffer.index(b"\n", start) + 1)
        found = buffer.find(b"\n\r\n", start)
        return self._take(found + 3 if found >= 0 else len(buffer))

    async def _read_head(
        self, parser: httptools.HttpRequestParser | httptools.HttpResponseParser, head: Head
    ) -> bool:
        """Return False if the stream ended before the head began."""
        assert not self.within_body
        size = 0
        begun = False
        while not head.complete:
            if not (self.has_unread or await self._receive()):
                if begun:
                    raise CutShort
                return False
            breaks = None if begun else _LINE_BREAKS.match(self._buffer, self._offset)
            piece = self._take(breaks.end()) if breaks else self._take_to_blank_line()
            size += len(piece)
            begun = not breaks
            if size > HEAD_BYTES:
                raise BadMessage(f"the head is larger than {HEAD_BYTES // 1024} KiB", 431)
            _feed(parser, piece)
        head.validate(parser.get_http_version())
        return True

    def _begin_body(self, head: Head) -> None:
        self._remaining = head.length
        if head.chunked:
            chunks = _Chunks()
            self._chunked = httptools.HttpResponseParser(chunks), chunks
            self._chunked[0].feed_data(_CHUNKED_HEAD)

    def _decode_chunks(self, parser: httptools.HttpResponseParser, chunks: _Chunks) -> bytes:
        for _ in range(_PIECES_PER_TURN):
            if chunks.complete or not self.has_unread:
                break
            piece, count = self._take_to_blank_line(), len(chunks.parts)
            _feed(parser, piece)
            has_data = len(chunks.parts) > count
            chunks.framing_bytes = 0 if has_data else chunks.framing_bytes + len(piece)
            if chunks.framing_bytes > HEAD_BYTES:
                raise BadMessage("a chunk's extensions or the trailers are too long", 431)
        if chunks.complete:
            self._chunked, self._remaining = None, 0
        data = b"".join(chunks.parts)
        chunks.parts.clear()
        return data


class _CachedHead:
    """A cache of one parsed head. A client's next one usually differs only in its length."""

    def __init__(self, head: RequestHead, before: bytes, after: bytes) -> None:
        self._before = before
        self._after = after
        self._head = head.copy()
        self._index = [name.lower() for name, _ in head.fields].index(b"content-length")

    def match(self, data: bytes) -> tuple[RequestHead, int] | None:
        """The head with which `data` begins, and its size."""
        if not data.startswith(self._before):
            return None
        digits = _DIGITS.match(data, len(self._before))
        if not (digits and data.startswith(self._after, digits.end())):
            return None
        head = self._head.copy()
        head.length = int(length := digits[0])
        head.headers["content-length"] = length.decode()
        head.fields[self._index] = head.fields[self._index][0], length
        return head, digits.end() + len(self._after)


class RequestReader(Reader):
    _cached: _CachedHead | None = None

    def next_if_whole(self, data: bytes) -> RequestHead | None:
        """Take bytes that the caller has read from the stream. No earlier ones may be unread.

        If they are exactly one request whose head is the cached one, return that head. Otherwise
        they are kept for `next_head`.
        """
        self._buffer, self._offset = data, 0
        if self._cached and (found := self._cached.match(data)):
            head, size = found
            if head.length == len(data) - size > 0:
                self._offset, self._remaining = size, head.length
                return head
        return None

    async def next_head(self) -> RequestHead | None:
        """Read the next head, or None if the client has left. The last body must have been read.

        To accept an upgrade or a CONNECT, go on with `take_unread`; to decline, just read on.
        A wait that is cancelled within a head loses it.
        """
        assert not self.within_body
        if not (self.has_unread or await self._receive()):
            return None
        first_bytes = self._buffer if self._offset == 0 else b""
        if self._cached and (found := self._cached.match(first_bytes)):
            self._take(found[1])
            self._remaining = found[0].length
            return found[0]
        head = RequestHead()
        parser = httptools.HttpRequestParser(head)
        if not await self._read_head(parser, head):
            return None
        head.method = parser.get_method().decode()
        if "," in head.headers.get("host", ""):
            raise BadMessage("there must be one Host header")
        if head.method == "CONNECT" and head.length != 0:
            raise BadMessage("CONNECT has no body")
        if head.length:
            whole, blank, _ = first_bytes[:_CACHED_HEAD_BYTES].partition(b"\r\n\r\n")
            length = _LENGTH.search(whole) if blank and whole[:1].isalpha() else None
            if length:
                self._cached = _CachedHead(
                    head, whole[: length.start(1)], whole[length.end() :] + blank
                )
        self._begin_body(head)
        return head


class ResponseReader(Reader):
    async def next_head(self, method: str) -> ResponseHead | None:
        """Read the head of the response to a `method` request. A 1xx response is returned too.

        None if the server has left. A wait that is cancelled within a head loses it.
        """
        head = ResponseHead()
        parser = httptools.HttpResponseParser(head)
        if not await self._read_head(parser, head):
            return None
        status = head.status = parser.get_status_code()
        is_tunnel = method == "CONNECT" and status // 100 == 2
        if method == "HEAD" or is_tunnel or status < 200 or status in (204, 304):
            head.chunked, head.length = False, 0
        elif not head.chunked and "content-length" not in head.headers:
            head.length, head.keep_alive = None, False
        self._begin_body(head)
        return head


def encode_head(start_line: bytes, fields: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Raises `ValueError` for a line break in any part, which would pass for a header."""
    lines = [start_line, *(b"%b: %b" % field for field in fields), b"", b""]
    head = b"\r\n".join(lines)
    if not head.count(b"\n") == head.count(b"\r") == len(lines) - 1:
        raise ValueError("a header holds a line break")
    return head


def encode_chunk(data: bytes) -> bytes:
    """Empty data gives no chunk, since an empty chunk would end the body."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _feed(parser: httptools.HttpRequestParser | httptools.HttpResponseParser, data: bytes) -> None:
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass
    except httptools.HttpParserError as error:
        if isinstance(error, httptools.HttpParserCallbackError) and error.__context__:
            raise error.__context__ from None
        raise BadMessage(f"malformed HTTP: {error}") from None
