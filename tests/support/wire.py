"""A transport with no process or socket behind it, for tests on the virtual clock."""

import json

import trio

from paddock_protocol.errors import Unavailable
from paddock_protocol.servers import ServerSpec, ToolPolicy
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer


def new_monitor():
    spec = ServerSpec(
        name="s",
        transport="stdio",
        command="s",
        enabled=True,
        authentication="none",
        tool_policy=ToolPolicy("all", []),
    )
    redactor = Redactor()
    return Monitor(StoredServer(ServerRecord.new(spec), None), AuditTrail(redactor), redactor)


class Wire:
    """The test plays the server: it reads `sent`, and speaks through `say`."""

    process = None
    takes_at_once = True

    def __init__(self, *, shutdown_seconds=0, stop_seconds=0):
        self.sent = []
        self.budget = Budget()
        self.unread = set()
        self.abandoned = []
        self.halts = []
        self.receiver = None
        self._shutdown_seconds = shutdown_seconds
        self._stop_seconds = stop_seconds
        self._lost = trio.Event()

    @property
    def methods(self):
        return [message.get("method") for message in self.sent]

    def say(self, cause=None, **message):
        self.receiver.receive(json.dumps({"jsonrpc": "2.0", **message}).encode(), cause)

    def greet(self):
        request = self.sent[-1]
        assert request["method"] == "initialize"
        self.say(id=request["id"], result={"protocolVersion": "2025-11-25", "capabilities": {}})

    def lose(self):
        self._lost.set()

    async def run(self, receiver, *, task_status):
        self.receiver = receiver
        task_status.started()
        try:
            await self._lost.wait()
            receiver.close(lost := Unavailable("the wire was cut"))
            raise lost
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(self._stop_seconds)

    def send(self, message):
        self.sent.append(json.loads(message.data))

    def abandon(self, request_id):
        self.abandoned.append(request_id)

    def start_deadline(self, began, timeout):
        return began + timeout

    def explain(self, failure):
        return failure

    def take_back(self, request_ids):
        return [each for each in request_ids if each in self.unread]

    def halt(self, *, at_once):
        self.halts.append(at_once)

    async def finish_handshake(self):
        pass

    async def shut_down(self):
        await trio.sleep(self._shutdown_seconds)
