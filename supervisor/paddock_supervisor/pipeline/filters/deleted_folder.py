"""Adds to a failed call that the folder of its process has been deleted meanwhile.

The process goes on running in the deleted folder, and its own errors seldom name the cause. If the
folder has been made again, the process is replaced, so that the next call works.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from paddock_protocol.jsonrpc import Reply
from paddock_protocol.remedies import Remedy
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.upstream.projects import Project


class DeletedFolder(Filter):
    """`remarks` makes the filter that adds a cause to a failed reply."""

    def __init__(self, remarks: Callable[["_FolderCheck"], Filter]) -> None:
        self._remarks = remarks

    def explain_failure(self, exchange: Exchange, reply: Reply) -> Reply:
        if exchange.own_answer or not exchange.session.project:
            return reply
        return self._remarks(_FolderCheck(exchange.session.project)).explain_failure(
            exchange, reply
        )


class _FolderCheck(NamedTuple):
    project: Project

    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None:
        subject = f"The server's folder, {self.project.path},"
        try:
            found = os.stat(self.project.path)
        except FileNotFoundError:
            return f"{subject} no longer exists", Remedy("change_folder")
        except OSError:
            return None  # The daemon's own user may be unable to look there.
        inode = found.st_dev, found.st_ino
        if self.project.inode in (None, inode):
            return None
        self.project.note_inode(inode)
        cause = f"{subject} was deleted and made again, so the server is being restarted"
        return cause, Remedy("call_again")
