"""Adds to a failed call that the folder of its process has been deleted meanwhile.

The process goes on running, and its own errors seldom name the cause.
"""

import os
from typing import NamedTuple

from paddock_protocol.jsonrpc import Reply
from paddock_protocol.remedies import Remedy
from paddock_supervisor.pipeline.call_record import OK
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.filters.limit_remarks import LimitRemarks


class DeletedFolder(Filter):
    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.record.outcome == OK or exchange.own_answer or not exchange.session.folder:
            return reply
        return LimitRemarks(_Folder(exchange.session.folder)).rewrite_reply(exchange, reply)


class _Folder(NamedTuple):
    path: str

    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None:
        try:
            os.stat(self.path)
        except FileNotFoundError:
            return f"The server's folder, {self.path}, no longer exists", Remedy("change_folder")
        except OSError:
            pass  # The daemon's own user may be unable to look there.
        return None
