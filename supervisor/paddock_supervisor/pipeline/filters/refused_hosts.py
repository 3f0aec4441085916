"""Adds to a failed call what the server's proxy refused meanwhile, and how to allow it.

A server seldom says more than "fetch failed".
"""

from paddock_protocol import rawjson
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.observe.denials import Denials
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class RefusedHosts(Filter):
    def __init__(self, denials: Denials) -> None:
        self._denials = denials

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        refused = self._denials.since(exchange.summary.started)
        if not refused:
            return reply
        if reply.error:
            message = self._denials.explained(reply.error_message, exchange.summary.started)
            error = rawjson.members_or_none(reply.error)
            return Reply(error=rawjson.raw({**error, "message": message})) if error else reply
        result = rawjson.members_or_none(reply.result)
        if rawjson.get(result, "isError") is not True:
            return reply
        try:
            blocks = rawjson.items(result.get("content", b"[]"))
        except rawjson.BadJson:
            return reply
        content = [*blocks, {"type": "text", "text": refused}]
        return Reply(rawjson.raw({**result, "content": content}))
