"""Keeps a server's credentials from the harness, in all that the server sends."""

import re
from typing import Final

from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.errors import ArgumentsDenied
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.masking_cursors import CursorSubstitutes
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter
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
        self._cursors = CursorSubstitutes()

    def admit(self, exchange: Exchange) -> None:
        arguments = exchange.request.params.get("arguments")
        if self._on and arguments and (mark := self._secrets.masker.mark_in(arguments)):
            raise ArgumentsDenied(
                f"the arguments hold {mark}, which stands for a credential that was masked; "
                "writing it back would destroy the real value, so leave that text out"
            )
        if self._cursors.kept and "cursor" in exchange.request.params:
            # A request for a page may be translated for its server before `before_send` sees it.
            self._cursors.restore(exchange.request)

    def before_send(self, exchange: Exchange, attempt: Attempt) -> None:
        """Restore cursors only now: a repeat skips `admit`, and no rule should see a credential."""
        if self._cursors.kept:
            self._cursors.restore(exchange.request)

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.own_answer:
            return self._redact_own_error(reply)
        names: set[str] = set()
        body = reply.error or reply.result
        masked = self._mask(body, names)
        if not names:
            return reply
        if exchange.request.method == "tools/list" and not reply.error:
            masked = _with_names_of(body, masked)
        elif not reply.error:
            hidden = self._cursors.hide(body, exchange.request, self._holds_credential)
            masked = masked if hidden is body else self._mask(hidden, names)
        where = exchange.tool or exchange.request.method
        which = ", ".join(sorted(names))
        self._monitor.report("secret.masked", f"masked {which} in the reply to {where:.128}")
        return Reply(error=masked) if reply.error else Reply(masked)

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        if not self._secrets.masker.credentials:
            return params
        names: set[str] = set()
        masked = self._mask(rawjson.raw(params), names)
        return rawjson.members(masked) if names else params

    def _mask(self, data: Raw, names: set[str]) -> Raw:
        masked = self._secrets.masker.mask(data, names) if self._on else data
        return _without_marked_binaries(masked) if names else data

    def _holds_credential(self, data: Raw) -> bool:
        return self._secrets.masker.mask(data, set()) is not data

    def _redact_own_error(self, reply: Reply) -> Reply:
        """Only what can quote a server is redacted: programs depend on the codes and names."""
        if not reply.error:
            return reply
        redactor, error = self._secrets.redactor.shared, rawjson.members(reply.error)
        error["message"] = rawjson.raw(redactor.text(reply.error_message))
        data = rawjson.members_or_none(error.get("data"))
        if remedy := rawjson.get(data, "remedy"):
            remedy |= {"values": redactor.value(remedy["values"])} if "values" in remedy else {}
            data["remedy"] = rawjson.raw(remedy)
        if cause := rawjson.get_text(data, "cause"):
            error["data"] = rawjson.raw({**data, "cause": redactor.text(cause)})
        return Reply(error=rawjson.raw(error))


def _with_names_of(listing: Raw, masked: Raw) -> Raw:
    """A tool is called by its name, so the name is never masked."""
    fields = rawjson.members(masked)
    originals, tools = (rawjson.items(each["tools"]) for each in (rawjson.members(listing), fields))
    for index, original in enumerate(originals):
        if original != tools[index]:
            name = rawjson.members(original)["name"]
            tools[index] = rawjson.raw(rawjson.members(tools[index]) | {"name": name})
    return rawjson.raw({**fields, "tools": tools})


def _without_marked_binaries(data: Raw, depth: int = 0) -> Raw:
    """Replace each binary block that has a mark in it by text, since it no longer decodes."""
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
