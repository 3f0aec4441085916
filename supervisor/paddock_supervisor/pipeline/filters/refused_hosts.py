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
        began = exchange.summary.started
        if reply.error:
            message = self._denials.explained(reply.error_message, began)
            error = rawjson.members_or_none(reply.error) if message != reply.error_message else {}
            return Reply(error=rawjson.raw({**error, "message": message})) if error else reply
        result = rawjson.members_or_none(reply.result)
        if rawjson.get(result, "isError") is not True:
            return reply
        content = result.get("content", b"[]")
        if not (cause := self._denials.cause_of(bytes(content), began)):
            return reply
        try:
            blocks = [*rawjson.items(content), {"type": "text", "text": cause}]
        except rawjson.BadJson:
            return reply
        return Reply(rawjson.raw({**result, "content": blocks}))
