"""Harnesses that keep to `mcpServers`, and differ only in a field or two of an entry."""

from paddock_agent.harnesses.common.entry import Entry
from paddock_agent.harnesses.interface import Dialect, Spellings


class Others(Dialect):
    spellings = Spellings(
        type=("transport", "transportType"),
        url=("serverUrl",),
        allowed_tools=("enabledTools", "allowedTools"),
        denied_tools=("disabledTools",),
    )

    def allowed_tools(self, entry: Entry) -> list[str] | None:
        if not isinstance(entry.fields.peek("tools"), list):
            return None
        names = entry.fields.words("tools") or []
        return None if "*" in names else names
