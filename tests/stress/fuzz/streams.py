"""Targets that take a stream, whose result must not depend on where it is cut."""

import bz2
import codecs
import gzip
import json
import lzma
import re
import zlib
from contextlib import suppress

import h11
import trio
from msgspec import Raw

from paddock_protocol import jsonrpc
from paddock_protocol.credentials import Credential
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_protocol.secret_looks import is_plain_word
from paddock_protocol.sse import EventParser
from paddock_supervisor.base.http1 import BadMessage, RequestReader
from paddock_supervisor.base.masking import MARK, Masker
from paddock_supervisor.base.redaction import MASK, RedactedStream, Redactor
from paddock_supervisor.base.spellings import fold, utf8
from paddock_supervisor.egress.archives import Withheld
from paddock_supervisor.egress.scrubbing import ScrubbedBody, Scrubber
from tests.stress.fuzz.oracle import SEPARATOR, chunks, fields, same, standard, target, texts

LIMIT = 32


@target(
    "framing",
    b'\x01\x0f\xffshort\n\n{"jsonrpc":"2.0","id":"a\\"b","result":{"id":1,"text":"long"}}\nrest',
    b'\x07\xff{"result":{"text":"long enough to be dropped"},"id":12,"jsonrpc":"2.0"}\n',
)
def lines_are_those_of_split(data):
    sizes, stream = fields(data, 2)
    splitter, lines = LineSplitter(LIMIT), []
    for chunk in chunks(stream, sizes):
        lines += splitter.feed(chunk)
        assert splitter.buffered <= LIMIT
    whole = stream.split(b"\n")[:-1]
    assert lines == [x if len(x) <= LIMIT else Dropped(x[:1024], x[-1024:]) for x in whole]
    for line in whole:
        salvaged = jsonrpc.salvage_id(line[:1024], line[-1024:])
        pairs = standard(line, object_pairs_hook=tuple)
        if isinstance(pairs, tuple) and salvaged is not jsonrpc.NULL_ID:
            assert any(key == "id" and same(value, standard(salvaged)) for key, value in pairs)


class _Pieces(trio.abc.ReceiveStream):
    def __init__(self, pieces):
        self._pieces = iter(pieces)

    async def receive_some(self, max_bytes=None):
        return next(self._pieces, b"")

    async def aclose(self):
        pass


async def _requests(pieces):
    """Those that are whole, up to the first that is refused or that ends the connection."""
    reader, found = RequestReader(_Pieces(pieces)), []
    with suppress(BadMessage):
        while head := await reader.next_head():
            body = b""
            while piece := await reader.read_some():
                body += piece
            found.append((head.method.encode(), head.target, body))
            if not head.keep_alive:
                break
    return found


def _requests_by_h11(stream):
    with suppress(h11.RemoteProtocolError):
        while stream:
            parser, body = h11.Connection(h11.SERVER), b""
            parser.receive_data(stream)
            if not isinstance(head := parser.next_event(), h11.Request):
                return
            while isinstance(event := parser.next_event(), h11.Data):
                body += event.data
            if not isinstance(event, h11.EndOfMessage):
                return
            yield head.method, head.target, body
            stream = parser.trailing_data[0]


POST = b"POST /a HTTP/1.1\r\nHost: x\r\n"


@target(
    "http",
    b"\x00\xff%bContent-Length: 1\r\n\r\na\xff%bContent-Length: 4\r\n\r\n\r\n\r\n" % (POST, POST),
    b"\x05\xff%bTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n\r\n\r\n0\r\nA: b\r\n\r\n%b\r\n"
    % (POST, POST),
    b"\x01\xff%bConnection: upgrade\r\nUpgrade: h2c\r\n\r\nGET / HTTP/1.0\r\n\r\n" % POST,
)
def requests_are_those_of_h11(data):
    """Each separator ends a read, so that a head which repeats the last can begin one."""
    sizes, *reads = data.split(SEPARATOR)
    stream = b"".join(reads)
    found = trio.run(_requests, filter(None, reads))
    assert found == trio.run(_requests, chunks(stream, sizes))
    for ours, theirs in zip(found, _requests_by_h11(stream), strict=False):
        assert ours == theirs


def _by_the_standard(stream):
    """The WHATWG algorithm, less events with no data, and with spaces between data lines."""
    events, name, data, last_id, next_id = [], b"", [], b"", b""
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(codecs.BOM_UTF8))[:-1]:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if joined := b" ".join(data):
                events.append((name or b"message", joined))
            name, data, last_id = b"", [], next_id
        elif field == b"data":
            data.append(value)
        elif field == b"event":
            name = value
        elif field == b"id" and b"\0" not in value:
            next_id = value
    return events, last_id


def _events(parser, pieces):
    return [event for piece in pieces for event in parser.feed(piece)]


@target(
    "sse",
    b"\x02\xff\xef\xbb\xbfid: 1\r\nretry: 50\revent: e\ndata: a\ndata\n: c\r\n\r\ndata:b\n\n",
    b'\x00\xff{"id":1,\n"result":"bare, and longer than the limit"}\n\ndata: cut',
)
def events_are_those_of_the_standard(data):
    sizes, stream = fields(data, 2)
    for options in ({"limit": LIMIT}, {}):
        cut, whole = EventParser(**options), EventParser(**options)
        events = _events(cut, chunks(stream, sizes))
        assert events == whole.feed(stream)
        assert (cut.last_id, cut.retry_ms) == (whole.last_id, whole.retry_ms)
        assert not options or cut.buffered <= 3 * LIMIT
        if not options and not re.search(rb"[{\[]", stream):
            assert (events, cut.last_id) == _by_the_standard(stream)
        assert cut.unfinished() == whole.unfinished()


@target(
    "redaction",
    b'\x00\x05\xffhunter2hunter2\xff2hunter/"x\xffa hunter2hunter2hunter/"x b 2hunter%2F%22x hun',
)
def no_secret_outlives_redaction(data):
    _, *secrets, text = texts(data, 4)
    redactor = Redactor()
    redactor.remember("server", secrets)
    stream = RedactedStream(redactor)
    written = "".join(map(stream.feed, chunks(text, fields(data, 2)[0])))
    written += stream.finish()
    # Spaces at its ends are no part of a secret, and one of quotes and spaces alone is not sought.
    for secret in (each for each in secrets if len(each) >= 8 and fold(utf8(each))):
        for shown in (written, redactor.text(text)):
            assert not any(secret in part for part in shown.split(MASK))
    if not any(len(secret) >= 8 for secret in secrets):
        assert written == text


@target(
    "masking",
    b'Zx7\xc3\xa9"Q\nv9\xffuser%\xff&lt; \\u00',
    b"ab9fQ2xL7pVb31mZ0cT8aK4wEr5YuI6oPs%\xff\x1b[%\xff41",
    b'GZx;\\"x-mcp-hea\\\\ud800\\ufffdG7\xa99v^GGz\xc0',
    b"b31mZ0cT8aK4wEr5YuI6oPsBF%BD%00%00%:414wEr\nYuI6oPsB",
    b"\0a\xcd\0\0" + b'"' * 90 + b"\xffjaa\xffa",
    b"\0\0&quot;\\u0000\\u0000\\u0000\\\xff\xff\xff\xff0Zx7\\u00eb&quot;*\\u0000\0\0\0$\t\\",
)
def no_credential_outlives_masking(data):
    secret, before, after = texts(data, 3)
    masker = Masker([Credential("KEY", secret)])
    for only_ascii in (True, False):
        text = utf8(json.dumps(before + secret + after, ensure_ascii=only_ascii))
        shown = json.loads(bytes(masker.mask(Raw(text), set())))
        if len(secret) >= 8 and fold(utf8(secret)) and not is_plain_word(secret):
            assert not any(secret in part for part in shown.split(MARK.format("KEY")))


@target(
    "archives",
    *(b"\x03\x07" + each.compress(b"a hunter2hunter2 b") for each in (gzip, bz2, lzma)),
    b"\x01\x09PK\x03\x04" + bytes(4) + b"\x08" + bytes(21) + zlib.compress(b"text")[2:],
)
def a_compressed_file_is_passed_whole_or_withheld(data):
    body = ScrubbedBody(Scrubber([Credential("KEY", "hunter2hunter2")], {"KEY": "fake"}), "")
    with suppress(Withheld):
        pieces = [piece for chunk in chunks(data[2:], data[:2]) for piece in body.feed(chunk)]
        passed = b"".join(pieces) + body.finish()
        assert b"hunter2hunter2" not in passed
        assert passed == data[2:] or b"fake" in passed or b"Hh4" in passed
