"""Adds to a failed call that the folder of its process has been deleted meanwhile.

The process goes on running, and its own errors seldom name the cause.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from paddock_protocol.jsonrpc import Reply
from paddock_protocol.remedies import Remedy
from paddock_supervisor.pipeline.call_record import OK
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter


class DeletedFolder(Filter):
    """`remarks` makes the filter that adds a cause to a failed reply."""

    def __init__(self, remarks: Callable[["_Folder"], Filter]) -> None:
        self._remarks = remarks

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.record.outcome == OK or exchange.own_answer or not exchange.session.folder:
            return reply
        return self._remarks(_Folder(exchange.session.folder)).rewrite_reply(exchange, reply)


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
