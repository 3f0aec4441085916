"""The `text` option: a text block for a result that has only `structuredContent`."""

from paddock_protocol import conversions
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class TextBlocks(Filter):
    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.session.wants_text and exchange.tool is not None and not reply.error:
            return Reply(conversions.with_text_block(reply.result))
        return reply
