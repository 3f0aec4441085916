"""What the bridge must remember to outlive the daemon: open requests, and the session's set-up."""

from __future__ import annotations

import json
import re

from paddock_protocol.may_have_run import with_may_have_run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Final

    Request = dict[str, Any]

# The daemon writes a response's id first, so a large result need not be parsed.
_ID: Final = rb'"(?:[^"\\]|\\.)*"|[^,]{1,4000}'
_RESPONSE: Final = re.compile(rb'\{"jsonrpc":"2.0","id":(%b),"(result|error)"' % _ID)
_ACKNOWLEDGEMENT: Final = b'{"jsonrpc":"2.0","method":"notifications/subscriptions/acknowledged"'
_SUBSCRIPTION_ID: Final = "io.modelcontextprotocol/subscriptionId"
_LISTEN: Final = "subscriptions/listen"
_SET_UP: Final = ("initialize", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_REPLAY_PREFIX: Final = "paddock-connect/"
_TOOL_CALL: Final = {"method": "tools/call"}
_KEPT_WHOLE: Final = (_LISTEN, *_SET_UP)

# For a short line, `json.loads` spends as long on the white space around it as on its value.
_decode: Final = json.JSONDecoder().raw_decode


class Ledger:
    """Two threads use a ledger. Each step that they could race on is one dictionary operation."""

    def __init__(self) -> None:
        # A request is kept whole only if it may have to be sent again.
        self._open: dict[object, Request | None] = {}
        self._set_up: dict[tuple[str, str], Request] = {}
        self._acknowledged: set[object] = set()

    @property
    def awaits_answers(self) -> bool:
        return len(self._open) > len(self._listens())

    @property
    def expects_notifications(self) -> bool:
        subscribed = any(method == "resources/subscribe" for method, _ in list(self._set_up))
        return subscribed or bool(self._listens())

    def note_from_harness(self, line: bytes) -> None:
        for message in _messages(line):
            method, request_id = message.get("method"), _key(message.get("id"))
            if method == "notifications/cancelled":
                self._settle(_key(_params(message).get("requestId")))
            elif method == "tools/call" and request_id is not None:
                self._open[request_id] = _TOOL_CALL
            elif method and request_id is not None:
                self._open[request_id] = message if method in _KEPT_WHOLE else None

    def forget(self, lines: list[bytes]) -> None:
        """Undo `note_from_harness` for lines that could not be sent."""
        for line in lines:
            for message in _messages(line):
                if "method" in message:
                    self._settle(_key(message.get("id")))

    def note_from_daemon(self, line: bytes) -> bool:
        """Whether to pass the line on: False for the answer to a request that was replayed."""
        if response := _RESPONSE.match(line):
            request_id = int(response[1]) if response[1].isdigit() else json.loads(response[1])
            request = self._settle(request_id)
            if request and request is not _TOOL_CALL and response[2] == b"result":
                self._remember(request)
            return not (isinstance(request_id, str) and request_id.startswith(_REPLAY_PREFIX))
        if line.startswith(_ACKNOWLEDGEMENT):
            request_id = json.loads(line)["params"]["_meta"][_SUBSCRIPTION_ID]
            repeated = request_id in self._acknowledged
            self._acknowledged.add(request_id)
            return not repeated
        if line.startswith(b"["):
            for message in _messages(line):
                self._settle(_key(message.get("id")))
        return True

    def fail_all(self, error: dict[str, Any], *, connection_lost: bool = False) -> list[bytes]:
        """Answer the open requests with `error`.

        After `connection_lost` they had been sent, so a call may have run. An acknowledged
        `subscriptions/listen` then stays open, to be replayed on the next connection.
        """
        spared = self._acknowledged if connection_lost else ()
        failed = [request_id for request_id in list(self._open) if request_id not in spared]
        of_a_call = with_may_have_run(error, connection_lost)
        return [
            error_line(
                json.dumps(request_id).encode(),
                of_a_call if self._settle(request_id) is _TOOL_CALL else error,
            )
            for request_id in failed
        ]

    def replay(self) -> list[bytes]:
        """The requests that restore the session in a new daemon."""
        set_up = [
            {**request, "id": f"{_REPLAY_PREFIX}{index}"}
            for index, request in enumerate(self._set_up.values())
        ]
        return [json.dumps(request).encode() for request in (*set_up, *self._listens())]

    def list_changes(self) -> list[bytes]:
        """The notifications for a harness whose tools have changed while the daemon was away."""
        notice = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
        notices: list[object] = [notice] if ("initialize", "") in self._set_up else []
        for listen in self._listens():
            wanted = _params(listen).get("notifications")
            if isinstance(wanted, dict) and wanted.get("toolsListChanged"):
                notices.append({**notice, "params": {"_meta": {_SUBSCRIPTION_ID: listen["id"]}}})
        return [json.dumps(each).encode() for each in notices]

    def _listens(self) -> list[Request]:
        return [each for each in list(self._open.values()) if each and each["method"] == _LISTEN]

    def _settle(self, request_id: object) -> Request | None:
        self._acknowledged.discard(request_id)
        return self._open.pop(request_id, None)

    def _remember(self, request: Request) -> None:
        method, uri = request["method"], str(_params(request).get("uri", ""))
        if method == "resources/unsubscribe":
            self._set_up.pop(("resources/subscribe", uri), None)
        elif method in _SET_UP:
            self._set_up[method, uri] = request


def error_line(request_id: bytes, error: dict[str, Any]) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (request_id, json.dumps(error).encode())


def _messages(line: bytes) -> list[dict[str, Any]]:
    try:
        # As leniently as the daemon reads it.
        text = line.replace(b"\r", b" ").decode(errors="replace").removeprefix("\ufeff")
        value, end = _decode(text := text.strip(" \t"))
    except (ValueError, RecursionError):
        return []  # The daemon says what is wrong with it.
    if end < len(text):
        return []
    if isinstance(value, list):
        return [each for each in value if isinstance(each, dict)]
    return [value] if isinstance(value, dict) else []


def _params(message: dict[str, Any]) -> dict[str, Any]:
    params = message.get("params")
    return params if isinstance(params, dict) else {}


def _key(request_id: object) -> object:
    return request_id if type(request_id) in (str, int, float) else None
