"""Sets up the network of one confined process: its variables, its listeners and its proxy.

With a `network` part the process gets a network namespace. It makes the sockets there at which all
its lookups and connections arrive, and hands them over. With a `broker` alone it keeps the
machine's network, and the daemon listens on the loopback that all share. Only its uid then
distinguishes it from the agent, so it needs its own.
"""

import contextlib
import socket
import time
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from paddock_protocol.errors import Refusal
from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.brokered_keys import BrokeredKeys
from paddock_supervisor.egress.hosts import DNS_PORT, LOOPBACK, Hosts
from paddock_supervisor.egress.variables import Trust, through_proxy, trusting, without_proxy
from paddock_supervisor.observe.denials import Denials
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.network import Network, NetworkAccess
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer

if TYPE_CHECKING:
    from paddock_supervisor.egress.proxy import Proxy


class ConfinedNetwork:
    """Start the process from `record`, which has stand-ins in the place of brokered values.

    While the process runs, this is a member of `running`.
    """

    def __init__(
        self,
        record: ServerRecord,
        stored: StoredServer,
        denials: Denials,
        start_soon: StartSoon,
        running: set[Network],
    ) -> None:
        self._stored = stored
        self._denials = denials
        self._start_soon = start_soon
        self._running = running
        self._began = time.perf_counter()
        self._allowed = None
        if listed := record.confinement.network:
            shared = stored.baseline.confinement.network
            self._allowed = Hosts(listed.allow, Hosts(shared.allow) if shared else None)
        self._proxy: Proxy | None = None
        self._listeners: set[tuple[str, int]] | None = None
        self._keys = keys = BrokeredKeys(record, stored)
        arguments = record.spec.args and keys.hide_in_arguments(record.spec.args)
        self.record = replace(
            record,
            spec=replace(record.spec, args=arguments),
            material=replace(record.material, env=keys.variables),
        )

    def explain(self, failure: Refusal) -> Refusal:
        return self._denials.explain(failure, self._began)

    def update_hosts(self) -> bool:
        # A later revision's hosts are not for this process, which is about to end.
        is_current = self._stored.record.revision == self.record.revision
        if not (self._allowed and is_current and (listed := self._stored.confinement.network)):
            return True
        self._allowed.replace(listed.allow)
        if self._proxy:
            self._proxy.close_unlisted(self._allowed)
        return self._listeners is None or self._allowed.listeners() <= self._listeners

    @contextlib.asynccontextmanager
    async def open(
        self, variables: Mapping[str, str], own_uid: int | None
    ) -> AsyncIterator[NetworkAccess]:
        self._check_requirements(own_uid)
        with contextlib.ExitStack() as held:
            self.update_hosts()
            self._running.add(self)
            held.callback(self._running.discard, self)
            try:
                access = await self._set_up(variables, own_uid, held)
            except OSError as error:
                raise CannotStart(f"cannot set up its proxy: {error}") from None
            yield access

    def _check_requirements(self, own_uid: int | None) -> None:
        name = self.record.spec.name
        if absent := self._keys.absent:
            raise CannotStart(
                f"{min(absent)} is brokered, but is not among its secret variables",
                Remedy("drop_brokered", name, (min(absent),)),
            )
        if own_uid is None and not self._allowed:
            raise CannotStart(
                "its broker could be used by others, since it has neither a uid of its own nor a "
                "network limit",
                Remedy("limit_network", name),
            )

    def _prepare(
        self, variables: Mapping[str, str], own_uid: int | None, held: contextlib.ExitStack
    ) -> tuple["Proxy", Trust]:
        """The proxy, and what makes it trusted. The first call imports much."""
        from paddock_supervisor.egress.connection import Brokerage
        from paddock_supervisor.egress.proxy import Proxy

        brokerage, trust = None, Trust({}, [])
        if self.record.confinement.broker:
            # Only a daemon that brokers pays for importing `cryptography`.
            from paddock_supervisor.egress.authority import Authority

            broker = Broker(self._keys.hosts, self._keys.stand_ins, self._keys.current)
            brokerage = Brokerage(broker, Authority())
            trust = held.enter_context(trusting(brokerage.authority.certificate, variables))
        only_uid = None if self._allowed else own_uid
        return Proxy(self._allowed, brokerage, self._denials, only_uid), trust

    async def _set_up(
        self, variables: Mapping[str, str], own_uid: int | None, held: contextlib.ExitStack
    ) -> NetworkAccess:
        hidden = self._keys.hide_in_variables(variables)
        proxy, trust = await trio.to_thread.run_sync(self._prepare, hidden, own_uid, held)
        self._proxy = proxy

        def serve(listener: socket.socket) -> None:
            serving = trio.CancelScope()
            held.callback(serving.cancel)
            self._start_soon(partial(_serve, serving, proxy, listener))

        if resolver := proxy.resolver:
            self._listeners = resolver.hosts.listeners()
            addresses = ["0.0.0.0", "::"] if resolver.needs_ipv6 else ["0.0.0.0"]
            for_dns = {(address, DNS_PORT) for address in addresses}
            sockets = [("refusals", "0.0.0.0", 0), *(("udp", *each) for each in for_dns)]
            sockets += [("tcp", *each) for each in self._listeners | for_dns]
            given = without_proxy(hidden)
        else:
            shared = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
            url, sockets = f"http://{LOOPBACK}:{shared.getsockname()[1]}", None
            serve(shared)
            given = through_proxy(hidden, url, self.record.variables())
        return NetworkAccess(given | trust.variables, trust.files, sockets, serve)


async def _serve(scope: trio.CancelScope, proxy: "Proxy", listener: socket.socket) -> None:
    with scope:
        await proxy.serve(listener)
