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
from urllib.parse import quote

import trio
from msgspec.structs import replace

from paddock_protocol.errors import Refusal
from paddock_protocol.extraction import places_in_argument
from paddock_protocol.remedies import Remedy
from paddock_protocol.secret_looks import is_plain_word
from paddock_protocol.stand_ins import keys_in, stand_ins_for, with_stand_ins
from paddock_supervisor.base.secret_needles import SHORTEST
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.egress.broker import Broker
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
        limits = record.confinement
        self._allowed = None
        if limits.network:
            shared = stored.baseline.confinement.network
            self._allowed = Hosts(limits.network.allow, Hosts(shared.allow) if shared else None)
        self._proxy: Proxy | None = None
        self._listeners: set[tuple[str, int]] | None = None
        self._brokered = limits.broker or {}
        values = record.material.env or {}
        self._absent = self._brokered.keys() - values.keys()
        # Keys, stand-ins and hosts are by a key's label, since one variable may hold several keys.
        self._real = self._keys = self._keys_in(values)
        self._keys_from = record.material
        self._stand_ins: dict[str, str] = {}
        self._key_hosts: dict[str, list[str]] = {}
        replaced = {}
        for name in self._brokered.keys() & values.keys():
            chosen = (limits.stand_ins or {}).get(name)
            stand_ins = stand_ins_for(record.id, name, values[name], chosen)
            replaced[name] = with_stand_ins(name, values[name], stand_ins)
            self._stand_ins |= stand_ins
            self._key_hosts |= dict.fromkeys(stand_ins, self._brokered[name])
        hidden = self._hide_in_variables(values) | replaced
        arguments = record.spec.args
        arguments = arguments and list(map(self._hide, arguments, ["", *arguments]))
        self.record = replace(
            record,
            spec=replace(record.spec, args=arguments),
            material=replace(record.material, env=hidden),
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
        if absent := self._absent:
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
        if self._brokered:
            # Only a daemon that brokers pays for importing `cryptography`.
            from paddock_supervisor.egress.authority import Authority

            broker = Broker(self._key_hosts, self._stand_ins, self._current_keys)
            brokerage = Brokerage(broker, Authority())
            trust = held.enter_context(trusting(brokerage.authority.certificate, variables))
        only_uid = None if self._allowed else own_uid
        return Proxy(self._allowed, brokerage, self._denials, only_uid), trust

    async def _set_up(
        self, variables: Mapping[str, str], own_uid: int | None, held: contextlib.ExitStack
    ) -> NetworkAccess:
        hidden = self._hide_in_variables(variables)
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

    def _current_keys(self) -> Mapping[str, str]:
        """There are none after a new revision, whose hosts may be others."""
        current = self._stored.record
        if current.revision != self.record.revision:
            return {}
        if current.material is not self._keys_from:
            self._keys_from, self._keys = (
                current.material,
                self._keys_in(current.material.env or {}),
            )
        return self._keys

    def _keys_in(self, values: Mapping[str, str]) -> dict[str, str]:
        found = (keys_in(name, values[name]) for name in self._brokered if name in values)
        return {label: key for keys in found for label, key in keys.items()}

    def _hide_in_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._hide(value, f"--{name}") for name, value in variables.items()}

    def _hide(self, text: str, flag: str) -> str:
        """Put stand-ins for the real values, since a key may also be in another variable or a URL.

        A password such as `postgres` may also be the user or the database, so a short value or a
        word is replaced only in the place of a credential. `flag` is what names the text.
        """
        # The longest first, or one that holds another would be left in part.
        for name, value in sorted(self._real.items(), key=lambda pair: -len(pair[1])):
            for spelling in (value, quote(value, safe="")) if value else ():
                if len(value) >= SHORTEST and not is_plain_word(value):
                    text = text.replace(spelling, self._stand_ins[name])
                    continue
                places = {(end, start) for start, end, _ in places_in_argument(text, flag)}
                for end, start in sorted(places, reverse=True):
                    # It may follow a scheme, such as `Bearer`.
                    if f" {text[start:end]}".endswith(f" {spelling}"):
                        text = text[: end - len(spelling)] + self._stand_ins[name] + text[end:]
        return text


async def _serve(scope: trio.CancelScope, proxy: "Proxy", listener: socket.socket) -> None:
    with scope:
        await proxy.serve(listener)
