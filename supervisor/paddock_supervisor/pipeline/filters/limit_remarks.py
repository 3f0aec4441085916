"""Adds to a failed call the limit that may have caused it, and how to widen that.

A server seldom says more than "fetch failed" or "permission denied".
"""

from typing import Protocol

from paddock_protocol import rawjson
from paddock_protocol.errors import remedy_fields
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.remedies import Remedy, explain, with_remark
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class _Denials(Protocol):
    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None: ...


class LimitRemarks(Filter):
    def __init__(self, denials: _Denials) -> None:
        self._denials = denials

    def explain_failure(self, exchange: Exchange, reply: Reply) -> Reply:
        if reply.error:
            return self._explained_error(exchange, reply)
        result = rawjson.members_or_none(reply.result)
        if rawjson.get(result, "isError") is not True:
            return reply
        content = result.get("content", b"[]")
        if not (found := self._denials.cause_of(bytes(content), exchange.record.started)):
            return reply
        text = explain(*found, "operator")
        try:
            blocks = [*rawjson.items(content), {"type": "text", "text": text}]
        except rawjson.BadJson:
            return reply
        return Reply(rawjson.raw({**result, "content": blocks}))

    def _explained_error(self, exchange: Exchange, reply: Reply) -> Reply:
        """Only the daemon's own error gets the remedy as data: a server's `data` is its own."""
        error, message = rawjson.members_or_none(reply.error), reply.error_message
        data = rawjson.members_or_none(error.get("data")) if exchange.own_answer else {}
        found = self._denials.cause_of(message.encode(errors="replace"), exchange.record.started)
        if not (error and found) or "remedy" in data:
            return reply
        cause, remedy = with_remark(message, found[0]), found[1]
        error["message"] = rawjson.raw(explain(cause, remedy, "operator"))
        if exchange.own_answer:
            error["data"] = rawjson.raw({**data, **remedy_fields(cause, remedy)})
        return Reply(error=rawjson.raw(error))
