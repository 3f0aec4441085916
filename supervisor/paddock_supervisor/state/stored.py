"""A server's current record, for objects that outlive any one record."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from msgspec.structs import replace

from paddock_protocol.baseline import Baseline, depends_on_folder
from paddock_protocol.confinement import Confinement
from paddock_protocol.rules import Rule
from paddock_supervisor.state.marks import Marks
from paddock_supervisor.state.rates import SentCalls
from paddock_supervisor.state.records import ServerRecord

# Returns a server's next record, at the same revision, or None to leave it unchanged.
Amendment: TypeAlias = Callable[[ServerRecord], ServerRecord | None]


class StoredServer:
    def __init__(
        self,
        record: ServerRecord,
        amend: Callable[[str, Amendment], Awaitable[bool]],
        sent_calls: SentCalls | None = None,
        baseline: Baseline | None = None,
        marks: Marks | None = None,
    ) -> None:
        self.record = record
        self.baseline = baseline or Baseline()
        self.sent_calls = sent_calls or SentCalls()
        self.marks = marks or Marks()
        self._amend = amend

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in force. The baseline's come last, so the server's own keep their numbers."""
        own, shared = self.record.rules, self.baseline.rules
        return (*own, *shared) if shared else own

    @property
    def confinement(self) -> Confinement:
        """The limits in force, as `Baseline.limits_with` gives them."""
        own = self.record.confinement
        return self.baseline.limits_with(own) if self.record.spec.transport == "stdio" else own

    def under_baseline(self, record: ServerRecord) -> ServerRecord:
        """The record from which to start a process. It is never stored."""
        return under_baseline(record, self.baseline)

    async def amend(self, amendment: Amendment) -> bool:
        """False if nothing was stored, as for a deleted server. Raises `storage_failed`."""
        return await self._amend(self.record.id, amendment)


def under_baseline(record: ServerRecord, baseline: Baseline) -> ServerRecord:
    """The record with the limits and the folder that the baseline gives its process."""
    if record.spec.transport != "stdio":
        return record
    entry = baseline.allow and baseline.allow.entry_for(record.spec)
    return replace(
        record,
        confinement=baseline.limits_with(record.confinement),
        # In the workspace, or in a folder that it names, the agent could put other code.
        starts_in_root=bool(entry and depends_on_folder(entry)),
    )
