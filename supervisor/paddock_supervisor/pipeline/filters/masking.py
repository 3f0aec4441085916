"""Keeps a server's credentials from the harness, in all that the server sends."""

from collections.abc import Callable
from typing import Final

from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.errors import ArgumentsDenied
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import BadJson, Members
from paddock_supervisor.base.masking import MARK, Masker
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.state.records import ServerRecord

# The members under which MCP puts content blocks and tools, and how deep they can lie.
_HOLDERS: Final = ("content", "contents", "messages", "resource", "result", "tools")
_DEEPEST_BLOCK: Final = 6
_MOST_ITEMS: Final = 20_000
_BINARY_TYPES: Final = ("image", "audio")


class Masking(Filter):
    def __init__(self, record: ServerRecord, monitor: Monitor) -> None:
        self._monitor = monitor
        self._secrets = monitor.secrets
        self._on = record.settings.mask_results is not False

    def admit(self, exchange: Exchange) -> None:
        arguments = exchange.request.params.get("arguments")
        if self._on and arguments and (mark := self._secrets.masker.mark_in(arguments)):
            raise ArgumentsDenied(
                f"the arguments hold {mark}, which stands for a credential that was masked; "
                "writing it back would destroy the real value, so leave that text out"
            )

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.own_answer:
            return self._own(reply)
        body = reply.error or reply.result
        if not self._on or not self._secrets.masker.occurs_in(body):
            return reply
        walk = _Walk(self._secrets.masker)
        masked = walk.masked(body)
        if not walk.names:
            return reply
        where = exchange.tool or exchange.request.method
        names = ", ".join(sorted(walk.names))
        self._monitor.report("secret.masked", f"masked {names} in the reply to {where:.128}")
        return Reply(error=masked) if reply.error else Reply(masked)

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        masker = self._secrets.masker
        if not self._on or not masker.credentials:
            return params
        walk = _Walk(masker)
        masked = walk.masked(rawjson.raw(params))
        return rawjson.members(masked) if walk.names else params

    def _own(self, reply: Reply) -> Reply:
        """Programs read the rest of the daemon's own error, whatever word a secret may be."""
        if not reply.error:
            return reply
        message = self._secrets.redactor.shared.text(reply.error_message)
        return Reply(error=rawjson.raw({**rawjson.members(reply.error), "message": message}))


class _Walk:
    """Masks one message. It knows MCP's shapes as far as binary blocks and tools' names need."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self.names: set[str] = set()

    def masked(self, data: Raw, depth: int = 0, holder: str = "") -> Raw:
        if not self._masker.occurs_in(data):
            return data
        parse: Callable[[Raw], Members | list[Raw]] = (
            rawjson.items if memoryview(data)[0] == ord("[") else rawjson.members
        )
        try:
            parts = parse(data) if depth <= _DEEPEST_BLOCK else None
        except BadJson:
            parts = None
        if parts is None or len(parts) > _MOST_ITEMS:
            return self._masker.masked(data, self.names)
        if isinstance(parts, list):
            return rawjson.raw([self.masked(item, depth + 1, holder) for item in parts])
        return self._object(parts, depth, holder)

    def _object(self, fields: Members, depth: int, holder: str) -> Raw:
        if holder and (stand_in := self._withheld(fields)):
            return self._masker.masked(stand_in, self.names)
        apart: Members = {
            key: self.masked(fields[key], depth + 1, key) for key in _HOLDERS if key in fields
        }
        if holder == "tools" and "name" in fields:
            apart["name"] = fields["name"]
        rest = rawjson.raw({key: value for key, value in fields.items() if key not in apart})
        return rawjson.raw(apart | rawjson.members(self._masker.masked(rest, self.names)))

    def _withheld(self, block: Members) -> Raw | None:
        """Text in the place of a binary block that holds a credential: a part of one is no use."""
        key = "data" if rawjson.get(block, "type") in _BINARY_TYPES else "blob"
        names: set[str] = set()
        if key in block:
            self._masker.masked(block[key], names)
        if not names:
            return None
        self.names |= names
        marks = " ".join(MARK.format(name) for name in sorted(names))
        text = f"This binary content is withheld, because it holds {marks}"
        if key == "data":
            return rawjson.raw({"type": "text", "text": text})
        return rawjson.raw({"uri": block.get("uri", ""), "mimeType": "text/plain", "text": text})
