"""An operator's operations on calls: listing, approving, cancelling, and trying one out."""

from typing import Any

import trio
from msgspec.structs import replace

from paddock_protocol.calls import Approval, CallInFlight, Decision
from paddock_protocol.errors import CallRejected, ControlError
from paddock_protocol.rules import Effect, Trial, TrialVerdict
from paddock_protocol.shapes import InvalidField
from paddock_protocol.status import Author
from paddock_supervisor.environment.inspection import Inspection
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.observe.authors import acting_as, current_author
from paddock_supervisor.pipeline.approvals import arguments_of
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.filters.rules import Rules


class Governing:
    """No operation raises a revision, so all of them work during a Run."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def try_out(self, server_id: str, trial: Trial) -> TrialVerdict:
        server = self._registry.get(server_id)
        effect: Effect = "destructive"
        if server.revision.chain.find(Rules).needs_effect(trial.tool):
            tools = (await Inspection(server).list_tools()).tools
            listed = [t.effect for t in tools if t.name == trial.tool and t.verdict != "changed"]
            effect = (len(set(listed)) == 1 and listed[0]) or effect
        return await server.revision.chain.find(Rules).try_out(trial, effect)

    def calls(self) -> list[CallInFlight]:
        return [
            CallInFlight(**_common_fields(server, call), state=server.revision.calls.state_of(call))
            for server, call in self._oldest_first()
        ]

    async def approvals(self) -> list[Approval]:
        approvals = []
        for server, call in self._oldest_first():
            if held := server.revision.calls.approvals.held.get(call):
                # Only credentials are masked. Other material, such as a folder, may be what the
                # operator needs to see.
                redactor = server.monitor.secrets.redactor.shared
                marks = [replace(m, tool=redactor.text(m.tool)) for m in held.grounds.marks]
                uncut = {
                    "tool": redactor.text(call.tool or ""),
                    "arguments": redactor.value(arguments_of(held.exchange)),
                    "reason": redactor.text(held.grounds.reason),
                    "expires_at": held.expires_at,
                    "marks": marks or None,
                    "stateless": held.exchange.session.stateless,
                }
                approvals.append(Approval(**_common_fields(server, call) | uncut))
                await trio.lowlevel.checkpoint()
        return approvals

    def decide(self, call_id: str, decision: Decision) -> None:
        if decision.for_ and decision.decision != "allow":
            raise InvalidField("for", "goes only with the decision `allow`")
        for server, call in self._oldest_first():
            if call.id == call_id and call in server.revision.calls.approvals.held:
                name = server.monitor.redact(decision.by)
                with acting_as(replace(current_author() or Author("socket"), name=name)):
                    server.revision.calls.approvals.decide(call, decision)
                return
        message = "no call with this id waits for a decision; it may be decided or withdrawn"
        raise ControlError("approval_not_found", message)

    def cancel(self, call_id: str) -> None:
        for server, call in self._oldest_first():
            if call.id == call_id:
                server.monitor.report_decision("call.cancelled", call, None)
                server.revision.calls.stop(call, CallRejected("an operator cancelled the call"))
                return
        raise ControlError("call_not_found", "no call with this id is in flight; it may have ended")

    def _oldest_first(self) -> list[tuple[ManagedServer, CallRecord]]:
        servers = self._registry.servers.values()
        calls = ((server, call) for server in servers for call in server.revision.calls.current())
        return sorted(calls, key=lambda each: each[1].started)


def _common_fields(server: ManagedServer, call: CallRecord) -> dict[str, Any]:
    monitor = server.monitor
    return {
        "id": call.identify(),
        "server": server.record.spec.name,
        "tool": monitor.redact(call.tool),
        "caller": monitor.redact_caller(call.caller),
        "since": call.since,
    }
