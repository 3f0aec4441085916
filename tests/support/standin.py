"""A legacy Streamable HTTP server inside the test, for faults that a real one won't produce."""

import contextlib
import http.server
import json
import socket
import threading
import uuid

from tests.support.harness import META, MODERN


def words(text):
    return {"content": [{"type": "text", "text": text}]}


def unsupported(exchange, supported=MODERN):
    answer = exchange.error(-32022, "Unsupported protocol version")
    answer["error"]["data"] = {"supported": [supported], "requested": "?"}
    return answer


def acknowledgement(exchange):
    wanted = exchange.message["params"]["notifications"]
    params = {"notifications": wanted, "_meta": {META + "subscriptionId": exchange.id}}
    return {
        "jsonrpc": "2.0",
        "method": "notifications/subscriptions/acknowledged",
        "params": params,
    }


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Serves from a thread, and at exit hangs up on everyone."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.peers = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for peer in self.peers:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def verify_request(self, request, address):
        self.peers.append(request)
        return True


class Exchange:
    """One HTTP request. `kind` is the JSON-RPC method, or `response`, `GET` or `DELETE`."""

    def __init__(self, handler):
        self._handler = handler
        self.path, self.headers, self.peer = handler.path, handler.headers, handler.client_address
        body = handler.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.message = json.loads(body) if body else {}
        self.kind = self.message.get("method", "response") if body else handler.command
        self.id = self.message.get("id")
        self.session = self.headers.get("Mcp-Session-Id")
        self.hung_up = threading.Event()

    def answer(self, result):
        return {"jsonrpc": "2.0", "id": self.id, "result": result}

    def error(self, code, message, **members):
        error = {"code": code, "message": message}
        return {"jsonrpc": "2.0", "id": self.id, "error": error, **members}

    def reply(self, status, body=b"", headers=None):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        sized = {"Content-Type": "application/json", "Content-Length": len(body)}
        self.begin(status, sized | (headers or {}))
        self.write(body)

    def succeed(self, result, headers=None):
        self.reply(200, self.answer(result), headers)

    def begin(self, status, headers):
        self._handler.send_response(status)
        for name, value in headers.items():
            self._handler.send_header(name, value)
        self._handler.end_headers()

    def write(self, data):
        self._handler.wfile.write(data)

    def stream(self, *parts):
        """Open an event stream and send the parts. It lasts until `end` or `cut`."""
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.send(*parts)
        return self

    def send(self, *parts):
        """Each part is a message, or bytes to send as they are."""
        for part in parts:
            data = part if isinstance(part, bytes) else b"data: %s\n\n" % json.dumps(part).encode()
            self.write(b"%x\r\n%s\r\n" % (len(data), data))

    def end(self):
        self.write(b"0\r\n\r\n")

    def cut(self):
        self._handler.connection.shutdown(socket.SHUT_RDWR)

    def hold(self):
        """Wait until the client hangs up."""
        with contextlib.suppress(OSError):
            self._handler.connection.recv(1)
        self.hung_up.set()


class KeptAliveHandler(http.server.BaseHTTPRequestHandler):
    """A client may hang up at any time."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()


class _Handler(KeptAliveHandler):
    def do_POST(self):
        exchange = Exchange(self)
        self.server.exchanges.append(exchange)
        handlers = self.server.handlers
        handlers.get(exchange.kind, handlers["*"])(exchange)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


class StandIn(LoopbackServer):
    """`handlers` maps a kind of exchange, or `*`, to what is done in place of `behave`."""

    def __init__(self):
        super().__init__(_Handler)
        self.url = f"{self.origin}/mcp"
        self.exchanges = []
        self.sessions = set()
        self.tools = [{"name": "echo", "inputSchema": {"type": "object"}}]
        self.handlers = {"*": self.behave}

    def on(self, kind):
        return lambda handler: self.handlers.update({kind: handler})

    def seen(self, kind):
        return [exchange for exchange in self.exchanges if exchange.kind == kind]

    def behave(self, exchange, headers=None):
        if exchange.kind == "initialize":
            self.sessions.add(session := uuid.uuid4().hex)
            exchange.succeed(self.result(exchange), {"Mcp-Session-Id": session, **(headers or {})})
        elif exchange.session not in self.sessions:
            exchange.reply(404 if exchange.session else 400)
        elif exchange.kind == "GET":
            exchange.reply(405)
        elif exchange.id is None or exchange.kind == "response":
            exchange.reply(202)
        else:
            exchange.succeed(self.result(exchange), headers)

    def result(self, exchange):
        return {
            "initialize": {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {"listChanged": True}, "resources": {"subscribe": True}},
                "serverInfo": {"name": "stand-in", "version": "1"},
            },
            "tools/list": {"tools": self.tools},
            "tools/call": words("fine"),
        }.get(exchange.kind, {})
