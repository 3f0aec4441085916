"""The base class of filters. A filter overrides only the methods that it needs.

One filter serves all sessions of a server at one revision, and sees requests of every method. Its
methods never block. To make a request wait, `admit` or `before_send` returns a `Wait`, and is run
again when that is over. To refuse a request or its reply, a filter raises an `RpcError`, which
becomes the answer. Any other exception fails that one request as an internal error.

A call is a request together with its repeats for `input_required`, if it has any.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from paddock_protocol import headers
from paddock_protocol.errors import Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.listing import Listing, Tool

Verdict: TypeAlias = Literal["allowed", "denied", "changed"]


class Attempt(Struct):
    """A request that is about to go out on a connection.

    `listing` has the server's tools, if they are known. A filter sets `mirrored` to the arguments
    that must be repeated in HTTP headers.
    """

    connection: Connection
    listing: Listing | None
    listing_failure: str = "the server's tools are not known"
    mirrored: headers.Mirrored = {}

    def require_listing(self) -> Listing:
        if self.listing is None:
            raise Unavailable(self.listing_failure)
        return self.listing


class Filter:
    def admit(self, exchange: Exchange) -> Wait | None:
        """Judge a call as it arrives, before a process is started for it.

        A call is admitted once, though its repeats have a `_meta` and answers of their own.
        """
        return None

    def needs_listing(self, exchange: Exchange, connection: Connection) -> bool:
        """Whether `before_send` needs the server's tools. They are then fetched, if not known."""
        return False

    def before_send(self, exchange: Exchange, attempt: Attempt) -> Wait | None:
        """Judge what depends on the server or on the moment.

        If every filter lets the request pass, it is sent before anything else can happen. That may
        be several times for one call: after a wait, an expired session or `input_required`, and
        when it was taken back from the pipe. It is not run for what the daemon asks in its own
        name, such as the pages of `tools/list`.
        """
        return None

    def judge_tool(self, tool: Tool) -> Verdict:
        """Only a tool that every filter allows is listed to a harness."""
        return "allowed"

    def explain_failure(self, exchange: Exchange, reply: Reply) -> Reply:
        """Like `rewrite_reply`, but it comes before that, and only if the outcome is not `ok`."""
        return reply

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        """Rewrite the answer: the daemon's if `exchange.own_answer`, and else the server's."""
        return reply

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        """Rewrite the parameters of a server's notification or question.

        A message that belongs to no request has no `exchange`, and is rewritten once for all
        sessions.
        """
        return params

    def ended(self, call: CallRecord) -> None:
        """Called once at the end of each call, even if the call never reached `admit`."""
