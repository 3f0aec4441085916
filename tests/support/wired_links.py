"""The links to a server whose every connection is a `Wire` that answers by itself."""

import json

import trio
from trio.testing import wait_all_tasks_blocked

from paddock_protocol import eras
from paddock_protocol.servers import Settings
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.listing_store import ListingStore
from paddock_supervisor.state.program_stamps import Stamp
from paddock_supervisor.transports.traits import Traits
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.links import Links
from paddock_supervisor.upstream.states import State
from tests.support.wire import Wire, new_monitor

CONNECT_TIMEOUT = 30


class InstantStore(ListingStore):
    """The virtual clock would not wait for a thread."""

    async def _take_stamp(self, folder):
        return Stamp(b"", b"")


def new_context(**fields):
    monitor = new_monitor()
    defaults = {
        "name": "s",
        "settings": Settings(),
        "connect_timeout": CONNECT_TIMEOUT,
        "monitor": monitor,
        "new_transport": None,
        "why_unavailable": lambda even_if_disabled=False: None,
        "screen": lambda method, params: params,
        "listing_store": InstantStore(ListingFiles(), monitor._stored),
    }
    return ServerContext(**defaults | fields)


class AnsweringWire(Wire):
    """Answers what `server.results` has, unless it is `frozen`, and leaves the rest open."""

    def __init__(self, server):
        super().__init__(stop_seconds=1)
        self.server = server
        self.frozen = False
        self.started_at = None

    async def run(self, receiver, *, task_status):
        self.started_at = trio.current_time()
        await super().run(receiver, task_status=task_status)

    def send(self, message):
        super().send(message)
        request = json.loads(message.data)
        if "id" in request and request.get("method") in self.server.results and not self.frozen:
            self.server.nursery.start_soon(self._answer, request)

    def finish_call(self):
        call = next(each for each in reversed(self.sent) if each.get("method") == "tools/call")
        self.say(id=call["id"], result={"content": []})

    async def _answer(self, request):
        await trio.sleep_until(self.started_at + self.server.start_seconds)
        result = self.server.results[request["method"]]
        self.say(id=request["id"], **(result if "error" in result else {"result": result}))


class Harness:
    """Is an owner, a member and a caller."""

    log_level = None

    def __init__(self):
        self.session = self
        self.heard = []
        self.asked = []

    def notify(self, method, params):
        self.heard.append(method)

    def ask(self, question):
        self.asked.append(question.method)


class WiredServer:
    def __init__(self, nursery, *, process=True, start_seconds=0, **settings):
        self.nursery = nursery
        self.start_seconds = start_seconds
        self.why_unavailable = None
        self.results = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": "first"}]},
            "resources/subscribe": {},
            "ping": {},
        }
        self._wires = []
        context = new_context(
            settings=Settings(**settings),
            traits=Traits(runs_process=process),
            new_transport=self._new_wire,
            why_unavailable=lambda even_if_disabled=False: self.why_unavailable,
        )
        self.monitor, self.listing_store = context.monitor, context.listing_store
        self.links = Links(context, nursery.start_soon, None)

    @property
    def wires(self):
        """Those that have been started."""
        return [wire for wire in self._wires if wire.receiver]

    @property
    def running(self):
        return sum(connection.state is State.READY for connection in self.links.connections)

    async def use(self, work, owner=None, client=eras.SHARED_CLIENT):
        return await self.links.use(client, owner, work)

    async def connect(self, owner=None, client=eras.SHARED_CLIENT):
        async def nothing(link, connection):
            return link

        return await self.use(nothing, owner, client)

    async def list_tools(self):
        return await self.use(lambda link, connection: connection.tools.fetch())

    async def begin_call(self):
        """A call that is in flight, with no task."""

        async def start(link, connection):
            return connection.start("tools/call", {}, caller=Harness())

        call = await self.use(start)
        await wait_all_tasks_blocked()
        return call

    async def subscribe(self, harness, owner=None):
        def add(link, connection):
            return link.subscriptions.add(connection, "file:///a", harness)

        await self.use(add, owner)

    def _new_wire(self):
        self._wires.append(AnsweringWire(self))
        return self._wires[-1]
