"""The marks that the Environment's rules name: listing them, reporting them and clearing them."""

from msgspec.structs import replace

from paddock_protocol.calls import Mark
from paddock_protocol.errors import ControlError
from paddock_protocol.rules import EarlierCall
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.environment.services import Services


class NamedMarks:
    def __init__(self, registry: Registry, services: Services) -> None:
        self._registry = registry
        self._audit = services.audit
        self._redactor = services.redactor
        self._marks = services.marks
        self._marks.named_calls = self._named_calls
        self._marks.on_named = self._report
        self._marks.to_copy = self._without_secrets

    def all(self) -> list[Mark]:
        return list(map(self._redact, self._marks.named()))

    def _without_secrets(self) -> list[Mark]:
        """A name that holds a secret is emptied, so that it still matches the rules' globs."""
        named = self._marks.named()
        return [each if self._redact(each) == each else replace(each, tool="") for each in named]

    def _redact(self, mark: Mark) -> Mark:
        return replace(mark, tool=self._redactor.text(mark.tool))

    async def clear(self) -> None:
        """A tool that is running keeps its mark, since the agent has yet to read its result."""
        running = {
            self._marks.find(server.record.spec.name, call.tool or "")
            for server in self._registry.servers.values()
            for call in server.revision.calls.current()
            if call.sent
        }
        self._marks.clear(keep=running)
        self._audit.record("marks.cleared", "the marks of earlier calls are cleared")
        self._reconsider_held_calls()
        try:
            await self._marks.store()
        except OSError as error:
            cause = f"the marks are cleared, but a restart would bring them back: {error.strerror}"
            raise ControlError("storage_failed", cause) from None

    def _named_calls(self) -> list[EarlierCall]:
        return [
            earlier
            for server in self._registry.servers.values()
            for rule in server.stored.rules
            for earlier in rule.after or ()
        ]

    def _report(self, mark: Mark) -> None:
        mark, server = self._redact(mark), self._registry.find(mark.server)
        self._audit.record(
            "mark.set",
            f"some rules apply from now on, after {mark.in_words()}",
            server.record if server else None,
            tool=mark.tool,
            call_id=mark.call_id,
            caller=mark.caller,
            runs=self._audit.runs,
        )
        self._reconsider_held_calls()

    def _reconsider_held_calls(self) -> None:
        for server in self._registry.servers.values():
            if any(rule.after for rule in server.stored.rules):
                server.revision.calls.approvals.reconsider()
