"""Keeps a server's credentials from the harness, in all that the server sends."""

import re
from typing import Final

from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.errors import ArgumentsDenied
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.state.records import ServerRecord

# The members under which MCP puts content blocks, and how deep they can lie.
_HOLDERS: Final = ("content", "contents", "messages", "resource", "result")
_DEEPEST_BLOCK: Final = 6
_MARK: Final = re.compile(rb'\[redacted:[^]"\\]*\]')
_MARKED_BINARY: Final = re.compile(rb'"(?:data|blob)"\s*:\s*"[^"\[]*+\[redacted:')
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
        body, names = reply.error or reply.result, set[str]()
        masked = self._masked(body, names)
        if not names:
            return reply
        if exchange.request.method == "tools/list" and not reply.error:
            masked = _with_names_of(body, masked)
        where = exchange.tool or exchange.request.method
        which = ", ".join(sorted(names))
        self._monitor.report("secret.masked", f"masked {which} in the reply to {where:.128}")
        return Reply(error=masked) if reply.error else Reply(masked)

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        if not self._secrets.masker.credentials:
            return params
        names: set[str] = set()
        masked = self._masked(rawjson.raw(params), names)
        return rawjson.members(masked) if names else params

    def _masked(self, data: Raw, names: set[str]) -> Raw:
        masked = self._secrets.masker.masked(data, names) if self._on else data
        return _without_marked_binaries(masked) if names else data

    def _own(self, reply: Reply) -> Reply:
        """Programs read the rest of the daemon's own error, whatever word a secret may be."""
        if not reply.error:
            return reply
        message = self._secrets.redactor.shared.text(reply.error_message)
        return Reply(error=rawjson.raw({**rawjson.members(reply.error), "message": message}))


def _with_names_of(listing: Raw, masked: Raw) -> Raw:
    """A tool is called by its name, so that stays whatever it holds."""
    fields = rawjson.members(masked)
    originals, tools = (rawjson.items(each["tools"]) for each in (rawjson.members(listing), fields))
    for index, original in enumerate(originals):
        if original != tools[index]:
            name = rawjson.members(original)["name"]
            tools[index] = rawjson.raw(rawjson.members(tools[index]) | {"name": name})
    return rawjson.raw({**fields, "tools": tools})


def _without_marked_binaries(data: Raw, depth: int = 0) -> Raw:
    """Text in the place of each binary block that has a mark in it: the rest of one is no use."""
    if depth > _DEEPEST_BLOCK or not _MARKED_BINARY.search(data):
        return data
    if memoryview(data)[0] == ord("["):
        return rawjson.raw([_without_marked_binaries(e, depth + 1) for e in rawjson.items(data)])
    fields = rawjson.members_or_none(data)
    key = "data" if rawjson.get(fields, "type") in _BINARY_TYPES else "blob"
    if depth and key in fields and (mark := _MARK.search(fields[key])):
        text = Raw(b'"This binary content is withheld, because it holds %s"' % mark[0])
        if key == "data":
            return rawjson.raw({"type": "text", "text": text})
        return rawjson.raw({"uri": fields.get("uri", ""), "mimeType": "text/plain", "text": text})
    inner: Members = {
        k: _without_marked_binaries(fields[k], depth + 1) for k in _HOLDERS if k in fields
    }
    return rawjson.raw({**fields, **inner}) if inner else data
