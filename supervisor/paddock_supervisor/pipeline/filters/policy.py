"""The allow or deny list. It needs only a tool's name, so a denied call starts no process."""

from paddock_protocol import policy
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter, Verdict
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.upstream.listing import Tool


class Policy(Filter):
    def __init__(self, record: ServerRecord) -> None:
        self._server_name = record.spec.name
        self._policy = record.spec.tool_policy

    def admit(self, exchange: Exchange) -> None:
        if (tool := exchange.record.tool) is not None and not policy.allows(self._policy, tool):
            raise policy.denial(tool, self._server_name)

    def judge_tool(self, tool: Tool) -> Verdict:
        return "allowed" if policy.allows(self._policy, tool.name) else "denied"
