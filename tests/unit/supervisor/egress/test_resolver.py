"""What a process in a namespace is told about names, and where its answers then lead."""

import contextlib
import random
import socket

import dns.message
import dns.rcode
import pytest
import trio

from paddock_protocol.confinement import Destination
from paddock_supervisor.egress import connection
from paddock_supervisor.egress.hosts import Hosts
from tests.support.proxy import ForwardProxy

# Never dialled: the `resolver` fixture turns every address into loopback.
PUBLIC, SECOND = "93.184.216.34", "93.184.216.35"
API, OTHER = "api.example.test", "other.example.test"


@pytest.fixture
async def resolver(resolver, api, plain_api):
    resolver.names = {API: [PUBLIC], OTHER: [PUBLIC]}
    resolver.ports = {443: api.server_port, 80: plain_api.server_port}
    return resolver


@pytest.fixture
async def greeter(nursery):
    """The port of a host that speaks first."""

    async def greet(stream):
        async with stream:
            await stream.send_all(b"220 ready")
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.receive_some()

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    await nursery.start(trio.serve_listeners, greet, listeners)
    return port


@pytest.mark.parametrize("kind", ["AAAA", "HTTPS", "ANY"])
async def test_other_kinds_of_record_are_answered_without_a_lookup(proxy, resolver, kind):
    bench = proxy([API])
    listed, unlisted = await bench.ask(API, kind), await bench.ask(f"data.{API}", kind)
    assert (listed.rcode(), listed.answer) == (dns.rcode.NOERROR, [])
    assert unlisted.rcode() == dns.rcode.NXDOMAIN
    assert resolver.asked == []


async def test_the_case_of_a_name_carries_no_data(proxy, resolver):
    assert await proxy([API]).look_up("aPi.EXamPle.tEST") == [PUBLIC]
    assert resolver.asked == [API]


async def test_a_name_that_no_host_can_have_is_not_looked_up_or_quoted(proxy, resolver):
    bench = proxy(["*"])
    for name in (r"`id`.example.test", r"a\.b.example.test", r"\010.example.test", "."):
        assert await bench.look_up(name) == []
    assert (resolver.asked, bench.remedies) == ([], [None])


async def test_a_packet_that_is_no_query_stops_nothing(proxy):
    bench, chance = proxy([API]), random.Random(1)
    query = dns.message.make_query(API, "A").to_wire()
    with trio.socket.socket(type=socket.SOCK_DGRAM) as udp:
        for _ in range(300):
            packet = bytearray(query[: chance.randrange(8, 2 * len(query))])
            packet[chance.randrange(len(packet))] = chance.randrange(256)
            await udp.sendto(packet, bench.name_server)
            assert await bench.look_up(API) == [PUBLIC]


async def test_search_domains_cause_no_refusal_of_their_own(proxy, resolver):
    resolver.settings.write_text("search svc.cluster.test cluster.test # a comment\n")
    bench = proxy([API])
    for name in (API, OTHER):
        for suffix in (".svc.cluster.test", ".cluster.test"):
            assert await bench.look_up(name + suffix) == []
    assert [remedy.values for remedy in bench.remedies] == [(OTHER,)]


async def test_the_address_that_was_dialled_is_tried_first(proxy, resolver):
    resolver.names[API] = [PUBLIC, "2600::1", SECOND]
    bench = proxy([API])
    assert await bench.look_up(API) == [PUBLIC, SECOND]
    assert (await bench.get(f"http://{SECOND}/", headers={"Host": API})).text == "hello"
    assert resolver.dialled == [SECOND, PUBLIC, "2600::1"]


async def test_a_name_from_the_hosts_file_needs_no_lookup(proxy, resolver):
    bench = proxy([API])
    resolver.hosts_file.write_text(f"# {SECOND} {API}\r\n{PUBLIC} {OTHER} API.example.test\r\n")
    attempts = [(PUBLIC, API), (PUBLIC, OTHER), (SECOND, API)]
    replies = [await bench.get(f"http://{at}/", headers={"Host": name}) for at, name in attempts]
    assert [each.status_code for each in replies] == [200, 403, 403]


async def test_a_proxy_for_https_alone_is_enough_to_resolve_a_name(proxy, resolver, monkeypatch):
    resolver.names.clear()
    assert await proxy([API]).look_up(API) == []
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    bench = proxy([API])
    assert await bench.look_up(API) == await bench.look_up(API) != []
    assert resolver.asked == [API] * 2


@pytest.mark.parametrize("is_known", [True, False])
async def test_a_database_is_reached_past_the_sandboxs_proxy_or_else_through_it(
    proxy, resolver, greeter, monkeypatch, is_known
):
    resolver.names = {API: [PUBLIC]} if is_known else {}
    with ForwardProxy() as outer:
        monkeypatch.setenv("ALL_PROXY", outer.origin)
        async with proxy([f"{API}:{greeter}"]).tunnel(f"{API}:{greeter}") as stream:
            assert await stream.receive_some() == b"220 ready"
    assert len(outer.heads) == (0 if is_known else 1)


async def test_one_failed_lookup_behind_a_proxy_does_not_cut_off_a_database(
    proxy, resolver, greeter, monkeypatch
):
    resolver.names.clear()
    with ForwardProxy() as outer:
        monkeypatch.setenv("ALL_PROXY", outer.origin)
        bench = proxy([f"{API}:{greeter}"])
        assert await bench.look_up(API) != [PUBLIC]
        resolver.names[API] = [PUBLIC]
        async with bench.tunnel(f"{API}:{greeter}") as stream:
            assert await stream.receive_some() == b"220 ready"
    assert (resolver.dialled, outer.heads) == ([PUBLIC], [])


async def test_a_client_that_is_slow_to_speak_is_still_judged(proxy, plain_api, monkeypatch):
    monkeypatch.setattr(connection, "_WEB_SILENCE_SECONDS", 0)
    bench = proxy([API])
    async with bench.tunnel(f"{API}:80") as stream:
        while not plain_api.peers:
            await trio.testing.wait_all_tasks_blocked(0.01)
        await stream.send_all(f"GET / HTTP/1.1\r\nHost: {OTHER}\r\n\r\n".encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 403 ")


async def test_dropping_a_private_address_closes_the_connections_of_its_name(
    proxy, resolver, greeter
):
    resolver.names[API], host = ["10.0.0.5"], f"{API}:{greeter}"
    bench = proxy([host, f"10.0.0.5:{greeter}"])
    async with bench.tunnel(host) as stream:
        assert await stream.receive_some() == b"220 ready"
        bench.hosts.replace([host])
        bench.proxy.close_unlisted(bench.hosts)
        with pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()


def test_a_host_must_be_in_the_baseline_too():
    hosts = Hosts(["*", "10.0.0.5", "10.0.0.6"], Hosts(["*.example.test", "10.0.0.5"]))
    names = [API, "10.0.0.5", "10.0.0.6", "elsewhere.test", PUBLIC]
    assert [name for name in names if Destination(name, 443) in hosts] == [API, "10.0.0.5"]


@pytest.mark.parametrize("name", ["wiki", "db.internal", "printer.local", "a.localhost"])
def test_a_star_covers_no_local_name(name):
    """Behind the sandbox's proxy, the daemon may be unable to see where such a name leads."""
    assert Hosts(["*"]).ports_of(name) == []
