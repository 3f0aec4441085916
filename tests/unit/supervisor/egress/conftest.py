import contextlib
import socket
import ssl

import dns.message
import httpcore
import httpx
import pytest
import trio
import trustme
from httpcore._backends.trio import TrioStream

from paddock_protocol.confinement import Destination, HostPattern, address_of
from paddock_protocol.stand_ins import stand_in_for
from paddock_supervisor.egress import dialing
from paddock_supervisor.egress import proxy as proxies
from paddock_supervisor.egress import resolver as resolvers
from paddock_supervisor.egress.authority import Authority
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.connection import Brokerage
from paddock_supervisor.egress.hosts import Hosts
from paddock_supervisor.egress.proxy import Proxy
from paddock_supervisor.observe.denials import Denials
from paddock_supervisor.transports import network
from tests.support.mock_api import MockApi


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def trusted(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.fixture
def api(authority):
    with MockApi(authority) as api:
        yield api


@pytest.fixture
def plain_api():
    with MockApi() as api:
        yield api


class Resolver:
    """Stands in for DNS, and for the network: what is dialled is noted, and found on loopback."""

    def __init__(self):
        self.names, self.asked, self.dialled = {}, [], []
        self.ports = {}

    def getaddrinfo(self, host, port, *_, **__):
        self.asked.append(host.decode())
        if host.decode() not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(0, 0, 0, "", (address, port)) for address in self.names[host.decode()]]


@pytest.fixture
async def resolver(monkeypatch, trusted, no_inherited_proxy, tmp_path):
    resolver, connect = Resolver(), dialing._connect

    async def on_loopback(addresses, port):
        resolver.dialled += addresses
        return await connect(["127.0.0.1"] if addresses else [], resolver.ports.get(port, port))

    resolver.hosts_file, resolver.settings = tmp_path / "hosts", tmp_path / "resolv.conf"
    resolver.hosts_file.write_text("127.0.0.1 localhost\n")
    monkeypatch.setattr(resolvers, "HOSTS_FILE", resolver.hosts_file)
    monkeypatch.setattr(resolvers, "RESOLV_CONF", resolver.settings)
    monkeypatch.setattr(dialing, "getaddrinfo", resolver.getaddrinfo)
    monkeypatch.setattr(dialing, "_connect", on_loopback)
    monkeypatch.setattr(network, "tls_context", lambda: trusted)
    return resolver


class Bench(httpcore.AsyncNetworkBackend):
    """A proxy in this process, as a server with the secret variable KEY would have it.

    With `allow`, its clients act as in a namespace: they ask its DNS socket, and dial the answer.
    There is no namespace here, so `dialled` tells the proxy which address each connection is for.
    """

    key = "real/key+with=signs-0123456789"
    stand_in = stand_in_for("S1", "KEY", key)

    def __init__(self, nursery, authority, allow, broker, only_uid, dialled):
        self._dialled = dialled
        self.values = {"KEY": self.key}
        self.events, self.remedies, self.notes = [], [], []
        self.denials = Denials(lambda: "demo", self.report, self.notes.append)
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.trust.verify_flags |= ssl.VERIFY_X509_STRICT
        authority.configure_trust(self.trust)
        brokerage = None
        if broker:
            keys = Broker({"KEY": broker}, {"KEY": self.stand_in}, lambda: self.values)
            brokerage = Brokerage(keys, Authority())
            self.trust.load_verify_locations(cadata=brokerage.authority.certificate.decode())
        self.hosts = None if allow is None else Hosts(allow)
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = listener.getsockname()[1]
        self.proxy = Proxy(self.hosts, brokerage, self.denials, only_uid)
        nursery.start_soon(self.proxy.serve, listener)
        if self.hosts:
            udp = socket.socket(type=socket.SOCK_DGRAM)
            udp.bind(("127.0.0.1", 0))
            self.name_server = udp.getsockname()
            nursery.start_soon(self.proxy.serve, udp)
        self.signed = {"Authorization": f"Bearer {self.stand_in}"}

    def report(self, *event, remedy):
        self.events.append(event)
        self.remedies.append(remedy)

    def client(self, **options):
        proxy = None if self.hosts else f"http://127.0.0.1:{self.port}"
        transport = httpx.AsyncHTTPTransport(proxy=proxy, verify=self.trust)
        if self.hosts:
            transport._pool._network_backend = self
        return httpx.AsyncClient(transport=transport, trust_env=False, **options)

    async def connect_tcp(self, host, port, **_):
        return TrioStream(await self.dial(host, port))

    async def ask(self, name, kind="A"):
        with trio.socket.socket(type=socket.SOCK_DGRAM) as udp:
            await udp.sendto(dns.message.make_query(name, kind).to_wire(), self.name_server)
            return dns.message.from_wire(await udp.recv(512))

    async def look_up(self, name):
        return [record.address for records in (await self.ask(name)).answer for record in records]

    async def dial(self, host, port):
        if not address_of(host):
            addresses = ["127.0.0.1"] if host == "localhost" else await self.look_up(host)
            if not addresses:
                raise httpcore.ConnectError("no such name")
            host = addresses[0]
        tcp = trio.socket.socket()
        await tcp.bind(("127.0.0.1", 0))
        self._dialled[tcp.getsockname()] = Destination(host, port)
        await tcp.connect(("127.0.0.1", self.port))
        return trio.SocketStream(tcp)

    async def get(self, url, **options):
        async with self.client(timeout=30) as client:
            return await client.get(url, **options)

    async def connect(self):
        return await trio.open_tcp_stream("127.0.0.1", self.port)

    @contextlib.asynccontextmanager
    async def tunnel(self, host):
        """A stream that leads to HOST:PORT."""
        if self.hosts:
            name, (port,), _ = HostPattern.parse(host)
            async with await self.dial(name, port) as stream:
                yield stream
            return
        async with await self.connect() as stream:
            await stream.send_all(f"CONNECT {host} HTTP/1.1\r\n\r\n".encode())
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 200 ")
            yield stream

    async def exchange(self, data):
        """All that the proxy answers to these bytes, until it closes."""
        async with await self.connect() as stream:
            await stream.send_all(data.encode("latin-1"))
            return b"".join([piece async for piece in stream]).decode("latin-1")


@pytest.fixture
async def proxy(nursery, authority, resolver, caplog, monkeypatch):
    dialled = {}
    monkeypatch.setattr(proxies, "_dialled", lambda tcp: dialled[tcp.getpeername()])

    def start(allow=None, broker=None, only_uid=None):
        return Bench(nursery, authority, allow, broker, only_uid, dialled)

    yield start
    assert not [record for record in caplog.get_records("call") if record.exc_info]
