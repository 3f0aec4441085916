"""Says in the daemon's own failure of a tool call whether the server may have run the call.

Without that, a harness cannot know whether it is safe to call again.
"""

from paddock_protocol import rawjson
from paddock_protocol.errors import INVALID_PARAMS
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.observe.server_log import STDERR_FOLLOWS
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class MayHaveRun(Filter):
    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if not exchange.own_answer or exchange.tool is None or not reply.error:
            return reply
        sent = exchange.summary.sent
        if not sent and reply.error_code == INVALID_PARAMS:
            return reply  # A denial says so itself.
        error = rawjson.members(reply.error)
        cause, separator, stderr = reply.error_message.partition(STDERR_FOLLOWS)
        fate = "may have run" if sent else "did not run"
        message = f"{cause} (the call {fate}){separator}{stderr}"
        data = {**rawjson.members_or_none(error.get("data")), "mayHaveRun": sent}
        return Reply(error=rawjson.raw({**error, "message": message, "data": data}))
