"""Receives an OAuth provider's redirect: at a loopback listener, or as a pasted address."""

import contextlib
import queue
import socket
import socketserver
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any, Final
from urllib.parse import parse_qsl, urlsplit

from paddock_protocol.servers import AuthorizationStart

_LOOPBACK: Final = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", "::1": "::1"}
_POLL_SECONDS: Final = 0.1


def _query_of(url: str) -> dict[str, str]:
    return dict(parse_qsl(url.partition("?")[2].partition("#")[0], keep_blank_values=True))


class Redirect:
    def __init__(self, start: AuthorizationStart) -> None:
        self._start = start
        self._arrived = queue.SimpleQueue[dict[str, str]]()
        self.listening = False
        self.listen_error: str | None = None

    @contextlib.contextmanager
    def listen(self) -> Iterator[None]:
        """Serve the redirect URI, if it is one of this machine's."""
        uri = urlsplit(_query_of(self._start.authorization_url).get("redirect_uri", ""))
        with contextlib.ExitStack() as stack:
            if uri.scheme == "http" and uri.hostname in _LOOPBACK:
                try:
                    listener = _RedirectListener(_LOOPBACK[uri.hostname], uri.port or 80, self)
                except OSError as error:
                    self.listen_error = f"cannot listen at {uri.netloc}: {error.strerror}"
                else:
                    stack.enter_context(listener)
                    threading.Thread(target=listener.serve_forever, args=[_POLL_SECONDS]).start()
                    stack.callback(listener.shutdown)
                    # This wakes the listener, which would otherwise stop only at its next poll.
                    stack.callback(listener.socket.shutdown, socket.SHUT_RD)
                    self.listening = True
            yield

    def matches(self, url: str) -> bool:
        """Whether this is the redirect of this login. Any local program can call the listener."""
        query = _query_of(url)
        return query.get("state") == self._start.state and bool(query.keys() & {"code", "error"})

    def take(self, url: str) -> None:
        """Keep a redirect for `poll`, even one with an error: the daemon checks who sent it."""
        query = {"iss": "", **_query_of(url)}
        outcome = ("error", "error_description") if "error" in query else ("code",)
        self._arrived.put({key: query[key] for key in ("state", "iss", *outcome) if key in query})

    def poll(self, seconds: float = 0) -> dict[str, str] | None:
        """The arguments of `complete_authorization`, if the redirect comes within this time."""
        with contextlib.suppress(queue.Empty):
            return self._arrived.get(timeout=seconds)
        return None


class _RedirectListener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, redirect: Redirect) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.redirect = redirect
        super().__init__((host, port), _RedirectHandler)

    def handle_error(self, *_: Any) -> None:
        """Print nothing: browsers open spare connections, and reset them."""


class _RedirectHandler(BaseHTTPRequestHandler):
    server: _RedirectListener

    def do_GET(self) -> None:
        ours = self.server.redirect.matches(self.path)
        text = b"Done. See the terminal.\n" if ours else b"This is not the expected login.\n"
        try:
            self.send_response(200 if ours else 400)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)
        finally:
            if ours:
                self.server.redirect.take(self.path)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: the request line holds the authorization code."""
