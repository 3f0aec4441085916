"""MCP clients that cost a few microseconds a call, since they share two cores with the subject."""

import itertools
import json
import os
import re
import select
import socket

VERSION = "2025-11-25"
PATIENCE_SECONDS = 30

_INFO = {"name": "bench", "version": "1"}
_MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientInfo": _INFO,
    "io.modelcontextprotocol/clientCapabilities": {"roots": {}, "elicitation": {"form": {}}},
}

_READ_BYTES = 1024 * 1024
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TOOL_NAME = re.compile(rb'"name": ?"(\w+)"')
_SESSION = re.compile(rb"\r\nmcp-session-id: *(\S+)", re.IGNORECASE)


class BadAnswer(Exception):
    """The answer is wrong, or there is none."""


class Client:
    """`send` one message; `receive` waits for at least one read, and returns what it completed.

    `common_params` are those that every request must carry.
    """

    def __init__(self):
        self.ids = itertools.count(1)
        self.offered = {}
        self.common_params = {}

    def initialize(self, capabilities=None):
        about = {"capabilities": capabilities or {}, "clientInfo": _INFO}
        greeting = self.request("initialize", {"protocolVersion": VERSION, **about})
        self.offered = greeting["capabilities"]
        self.notify(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
        return self

    def request(self, method, params):
        request_id, params = next(self.ids), params | self.common_params
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        self.send(json.dumps(message).encode())
        while not (answers := [each for each in self.receive() if "method" not in each]):
            pass
        if len(answers) != 1 or answers[0].get("id") != request_id or "result" not in answers[0]:
            raise BadAnswer(f"{method}: {answers!s:.300}")
        return answers[0]["result"]

    def notify(self, message):
        self.send(message)


class LineClient(Client):
    """One message a line, on two pipes or one socket."""

    def __init__(self, reading, writing):
        super().__init__()
        self._reading, self._writing = reading.fileno(), writing.fileno()
        self._poller = select.poll()
        self._poller.register(self._reading, select.POLLIN)
        self._unfinished = []

    def send(self, message):
        os.write(self._writing, message + b"\n")

    def receive(self):
        _wait(self._poller)
        if not (chunk := os.read(self._reading, 65536)):
            raise BadAnswer("the stream ended")
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, rest = chunk.split(b"\n")
        lines[0] = b"".join([*self._unfinished[:-1], lines[0]])
        self._unfinished = [rest]
        return [json.loads(line) for line in lines]


class ModernLineClient(LineClient):
    """Speaks revision 2026-07-28, which has no handshake: each request introduces its client."""

    def initialize(self):
        self.common_params = {"_meta": _MODERN_META}
        self.offered = self.request("server/discover", {})["capabilities"]
        return self


class HttpClient(Client):
    """Streamable HTTP in one session, with a kept-alive connection for each call in flight."""

    def __init__(self, port, path, token=None):
        super().__init__()
        self._port = port
        self._head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            + (f"Authorization: Bearer {token}\r\n" if token else "")
        ).encode()
        self._in_session = False
        self._poller = select.poll()
        self._idle = []
        self._busy = {}
        self._buffer = memoryview(bytearray(_READ_BYTES))

    def send(self, message):
        connection = self._idle.pop() if self._idle else self._connect()
        connection.sendall(b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(message), message))
        self._busy[connection.fileno()] = connection, bytearray()
        self._poller.register(connection, select.POLLIN)

    def notify(self, message):
        self.send(message)
        while self._busy:
            self.receive()

    def receive(self):
        messages = []
        for descriptor, _ in _wait(self._poller):
            connection, response = self._busy[descriptor]
            if not (count := connection.recv_into(self._buffer)):
                raise BadAnswer("the connection ended")
            response += self._buffer[:count]
            if (found := self._messages_of(response)) is not None:
                self._poller.unregister(descriptor)
                self._idle.append(self._busy.pop(descriptor)[0])
                messages += found
        return messages

    def close(self):
        """Hang up. The session goes on, and the next call connects again."""
        for connection in (*self._idle, *(connection for connection, _ in self._busy.values())):
            connection.close()
        self._idle, self._busy, self._poller = [], {}, select.poll()

    def _connect(self):
        connection = socket.create_connection(("127.0.0.1", self._port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _messages_of(self, response):
        """None until the response is complete."""
        start = response.find(b"\r\n\r\n") + 4
        if start < 4:
            return None
        head = response[:start]
        if length := _LENGTH.search(head):
            body = response[start:] if len(response) - start == int(length[1]) else None
        else:
            body = _dechunked(response, start) if response.endswith(b"\r\n0\r\n\r\n") else None
        if body is None:
            return None
        if not head.startswith(b"HTTP/1.1 20"):
            raise BadAnswer(repr(bytes(response[:500])))
        if not self._in_session and (session := _SESSION.search(head)):
            self._in_session = True
            self._head += b"Mcp-Session-Id: %b\r\n" % session[1]
            self._head += f"MCP-Protocol-Version: {VERSION}\r\n".encode()
        if head.startswith(b"HTTP/1.1 202"):
            return []
        if b"text/event-stream" not in head:
            return [json.loads(body)]
        lines = (line[5:] for line in body.splitlines() if line.startswith(b"data:"))
        return [json.loads(line) for line in lines if line.strip()]


class ModernHttpClient(HttpClient):
    """Speaks revision 2026-07-28, which has no session. It only calls tools."""

    def initialize(self):
        self.common_params = {"_meta": _MODERN_META}
        self._head += b"MCP-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/call\r\n"
        return self

    def send(self, message):
        head, name = self._head, _TOOL_NAME.search(message)[1]
        self._head += b"Mcp-Name: %b\r\n" % name
        super().send(message)
        self._head = head


def _wait(poller):
    if not (ready := poller.poll(PATIENCE_SECONDS * 1000)):
        raise BadAnswer(f"no answer in {PATIENCE_SECONDS} s")
    return ready


def _dechunked(response, position):
    parts = []
    while True:
        start = response.index(b"\r\n", position) + 2
        if not (size := int(response[position:start], 16)):
            return b"".join(parts)
        parts.append(response[start : start + size])
        position = start + size + 2
