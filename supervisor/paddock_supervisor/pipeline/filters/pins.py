"""`pinTools`: only a tool whose definition was approved is listed or called.

A call is judged at the moment of the send, by the listing of the connection that will carry it.
"""

from paddock_protocol import policy
from paddock_protocol.errors import ToolChanged
from paddock_protocol.remedies import Remedy
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter, Verdict
from paddock_supervisor.pipeline.listings import Listings
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.listing import Tool


class PinnedTools(Filter):
    def __init__(self, record: ServerRecord, listings: Listings) -> None:
        self._server_name = record.spec.name
        self._listings = listings

    def needs_listing(self, exchange: Exchange, connection: Connection) -> bool:
        return True

    def before_send(self, exchange: Exchange, attempt: Attempt) -> None:
        listings = self._listings
        if (name := exchange.tool) is None:
            return
        offered = attempt.require_listing().by_name.get(name, ())
        listings.report_changes(offered)
        if not offered and name not in listings.approved:
            raise policy.denial(name, self._server_name)
        if not offered or any(map(listings.has_changed, offered)):
            cause = f"tool {name!r:.130} differs from what was approved"
            raise ToolChanged(cause, Remedy("approve_pins", self._server_name))

    def judge_tool(self, tool: Tool) -> Verdict:
        return "changed" if self._listings.has_changed(tool) else "allowed"
