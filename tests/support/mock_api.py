"""An HTTP API on loopback, plain or under a private CA, which keeps what it is sent."""

import base64
import gzip
import json
import random
import ssl
import threading
import zlib
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

from tests.support.standin import KeptAliveHandler, LoopbackServer

NAMES = ("localhost", "127.0.0.1", "api.example.test", "other.example.test")


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes
    peer: tuple


class _Handler(KeptAliveHandler):
    def finish(self):
        super().finish()
        self.connection.close()

    def do_GET(self):
        url = urlsplit(self.path)
        route = getattr(self, "at_" + url.path.split("/")[1], self.at_home)
        body = b"" if route == self.at_early else self.read_body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(Seen(self.command, self.path, headers, body, self.client_address))
        self.query = dict(parse_qsl(url.query))
        self.key = headers.get("authorization", "").removeprefix("Bearer ")
        route()

    do_POST = do_HEAD = do_GET

    def read_body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, status=200, **headers):
        self.begin(status, Content_Length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def at_home(self):
        answer = self.server.answers.get(urlsplit(self.path).path)
        if answer is None:
            self.reply(b"hello", Content_Type="text/plain")
        else:
            self.reply(json.dumps(answer).encode(), Content_Type="application/json")

    def at_echo(self):
        """Quotes the key in every way, and sends that as `how` says."""
        key = self.key
        encoded = (base64.b64encode((pad + key).encode()).decode() for pad in ("", "a", "ab"))
        spellings = [key, quote(key, safe=""), json.dumps(key).replace("/", "\\/"), *encoded]
        body = " ".join([self.path, *spellings]).encode()
        self.send_as(body)

    def at_headers(self):
        seen = {**self.server.seen[-1].headers, "path": self.path, "say": self.query["say"]}
        self.send_as(json.dumps(seen).encode())

    def send_as(self, body):
        match self.query.get("how", "whole"):
            case "whole":
                self.reply(body, X_Echo=self.key)
            case "bytewise":
                self.begin(Transfer_Encoding="chunked")
                for byte in body:
                    self.wfile.write(b"1\r\n%c\r\n" % byte)
                self.wfile.write(b"0\r\n\r\n")
            case "unframed":
                self.begin(Connection="close")
                self.wfile.write(body)
            case "long":
                self.reply(b" ".join([body] * 3000))
            case "nested":
                inner = json.dumps({"key": self.key}).replace("/", "\\/")
                self.reply(json.dumps({"request": inner}).replace("/", "\\/").encode())
            case "file":
                padding = random.Random(1).randbytes(int(self.query.get("padding", 0)))
                self.server.last_file = gzip.compress(padding + body)
                self.reply(self.server.last_file, Content_Type="application/gzip")
            case "zlib" | "raw" as kind:
                packed = zlib.compress(body, wbits=15 if kind == "zlib" else -15)
                self.reply(packed, Content_Encoding="deflate")
            case encoding:
                self.reply(gzip.compress(body), Content_Encoding=encoding)

    def at_redirect(self):
        self.reply(b"", 302, Location=self.query["to"])

    def at_events(self):
        self.begin(Transfer_Encoding="chunked")
        self.wfile.write(b"d\r\ndata: first\n\n\r\n")
        self.connection.recv(1)
        self.server.hung_up.set()

    def at_early(self):
        self.reply(b"too large", 413, Connection="close")
        self.rfile.read()

    def at_last(self):
        """Closes a connection that it has said it keeps."""
        self.reply(b"goodbye")
        self.connection.shutdown(2)
        self.server.hung_up.set()

    def at_short(self):
        self.begin(Content_Length=100_000)
        self.wfile.write(b"only this ")
        self.close_connection = True

    def at_socket(self):
        self.begin(101, Connection="Upgrade", Upgrade="websocket")
        while data := self.connection.recv(1000):
            self.wfile.write(data.upper())

    def log_message(self, *_):
        pass


class MockApi(LoopbackServer):
    """`authority` is a `trustme.CA`. `answers` has the JSON to give for a path."""

    def __init__(self, authority=None, names=NAMES):
        super().__init__(_Handler)
        self.seen, self.answers, self.hung_up = [], {}, threading.Event()
        self.scheme = "https" if authority else "http"
        self.context = authority and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if authority:
            authority.issue_cert(*names).configure_cert(self.context)
            self.context.set_alpn_protocols(["h2", "http/1.1"])

    def host(self, name="localhost"):
        return f"{name}:{self.server_port}"

    def url(self, path="/", name="localhost"):
        return f"{self.scheme}://{self.host(name)}{path}"

    def get_request(self):
        connection, address = super().get_request()
        if self.context:
            secure = {"server_side": True, "do_handshake_on_connect": False}
            connection = self.context.wrap_socket(connection, **secure)
        return connection, address
