"""Takes stored secrets out of errors and log messages, as they are taken out of stderr."""

from paddock_protocol import eras, rawjson
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class Redaction(Filter):
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if not reply.error:
            return reply
        if not exchange.own_answer:
            return Reply(error=self._redactor.json(reply.error))
        # Programs read the rest of the daemon's own error, whatever word a secret may be.
        message = self._redactor.text(reply.error_message)
        return Reply(error=rawjson.raw({**rawjson.members(reply.error), "message": message}))

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        if method != eras.LOG_MESSAGE:
            return params
        return {key: self._redactor.json(value) for key, value in params.items()}
