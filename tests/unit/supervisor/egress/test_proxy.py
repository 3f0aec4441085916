"""Which hosts the proxy lets a server reach, and how it carries what it lets through."""

import os
import random
import socket
import threading

import httpx
import pytest
import trio

from paddock_protocol.confinement import address_of
from paddock_protocol.remedies import Remedy
from paddock_supervisor.egress import dialing
from paddock_supervisor.egress import proxy as proxies
from tests.support.proxy import ForwardProxy

# Never dialled: the `resolver` fixture turns every address into loopback.
PUBLIC = "93.184.216.34"


@pytest.mark.parametrize("is_limited", [True, False])
async def test_a_host_is_reached_with_and_without_tls(proxy, api, plain_api, is_limited):
    bench = proxy([api.host(), plain_api.host("127.0.0.1")] if is_limited else None)
    assert (await bench.get(api.url())).text == "hello"
    assert (await bench.get(plain_api.url("/a?b=c"))).text == "hello"
    assert plain_api.seen[0].target == "/a?b=c"
    assert not bench.events


async def test_a_refusal_names_the_host_and_its_remedy_and_asks_no_dns(proxy, resolver):
    bench = proxy(["api.example.test"])
    with pytest.raises(httpx.ConnectError):
        await bench.get("https://other.example.test/")
    refusal = await bench.get("http://10.0.0.5:8080/")
    assert refusal.status_code == 403
    assert "`paddock confine demo --host 10.0.0.5:8080`" in refusal.text
    assert [kind for kind, _ in bench.events] == ["egress.denied"] * 2
    hosts = ("other.example.test", "10.0.0.5:8080")
    assert bench.remedies == [Remedy("allow_hosts", "demo", (host,)) for host in hosts]
    assert bench.denials.cause_of(b"", 0).remedy == Remedy("allow_hosts", "demo", hosts)
    assert resolver.asked == resolver.dialled == []


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "192.168.0.9", "169.254.7.7", "100.64.0.1", "0.0.0.0"),
        *("224.0.0.9", "::1", "::", "fd00::1", "fe80::1", "::ffff:10.1.2.3", "64:ff9b::a01:203"),
        *("2002:a01:203::1", "fec0::1", "::a01:203", "64:ff9b:1::a01:203"),
    ],
)
@pytest.mark.parametrize("entry", ["*.example.test", "*"])
async def test_a_listed_name_does_not_lead_to_a_private_address(proxy, resolver, address, entry):
    resolver.names["api.example.test"] = [address]
    bench = proxy([entry])
    assert await bench.look_up("api.example.test") == []
    assert "private address" in bench.events[0][1]
    async with await bench.dial(str(address_of(address)), 80) as stream:
        await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 403 ")
    assert resolver.dialled == []


async def test_a_name_is_looked_up_once_and_only_what_was_judged_is_dialled(proxy, resolver, api):
    resolver.names["api.example.test"] = ["10.0.0.1", PUBLIC, "10.0.0.2"]
    bench = proxy([api.host("api.example.test"), api.host("10.0.0.2")])
    assert (await bench.get(api.url(name="api.example.test"))).text == "hello"
    assert resolver.asked == ["api.example.test"]
    assert resolver.dialled == [PUBLIC, "10.0.0.2"]


async def test_the_host_header_chooses_no_other_host(proxy, resolver, plain_api):
    resolver.names["api.example.test"] = [PUBLIC]
    url, other = plain_api.url(name="api.example.test"), {"Host": "other.example.test"}
    async with proxy([plain_api.host("api.example.test")]).client() as client:
        statuses = [
            (await client.get(url, headers=each)).status_code for each in (other, {}, other)
        ]
    assert (statuses, len(plain_api.seen)) == ([403, 200, 403], 1)


async def test_a_redirect_leads_to_no_other_host(proxy, plain_api):
    async with proxy([plain_api.host()]).client(follow_redirects=True) as client:
        with pytest.raises(httpx.ConnectError):
            await client.get(plain_api.url("/redirect?to=http://other.example.test/"))


@pytest.mark.parametrize(
    "request_",
    [
        "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "GET ftp://localhost/ HTTP/1.1\r\n\r\n",
        "CONNECT localhost HTTP/1.1\r\n\r\n",
        "CONNECT localhost:99999 HTTP/1.1\r\n\r\n",
        "CONNECT 2130706433:80 HTTP/1.1\r\n\r\n",
        "CONNECT 0x7f.1:80 HTTP/1.1\r\n\r\n",
        "CONNECT *.example.test:80 HTTP/1.1\r\n\r\n",
        "GET http://localhost:0/ HTTP/1.1\r\n\r\n",
        "GET http://localhost/ HTTP/1.1\r\nHost: localhost#\r\n\r\n",
        "CONNECT localhost:80@other.example.test:80 HTTP/1.1\r\n\r\n",
        "CONNECT `id`.example.test:80 HTTP/1.1\r\n\r\n",
        "POST http://localhost/ HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        "\x05\x01\x00",
    ],
)
async def test_what_is_malformed_goes_nowhere(proxy, resolver, request_):
    assert (await proxy().exchange(request_)).startswith("HTTP/1.1 400 ")
    assert resolver.dialled == []


async def test_http2_passes_through_a_tunnel(proxy, api):
    bench = proxy([api.host()])
    bench.trust.set_alpn_protocols(["h2"])
    async with bench.tunnel(api.host()) as stream:
        secured = trio.SSLStream(stream, bench.trust, server_hostname="localhost")
        await secured.do_handshake()
        assert secured.selected_alpn_protocol() == "h2"


@pytest.mark.parametrize("brokered", [False, True])
async def test_a_websocket_passes(proxy, plain_api, brokered):
    bench = proxy([plain_api.host()], [plain_api.host()] if brokered else None)
    async with bench.tunnel(plain_api.host()) as stream:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
        await stream.send_all(f"GET /socket HTTP/1.1\r\n{upgrade}\r\n\r\n".encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 101 ")
        await stream.send_all(b"\x81frame")
        assert await stream.receive_some() == b"\x81FRAME"


async def test_a_loopback_port_carries_any_bytes_and_a_half_close(proxy, nursery):
    async def count(stream):
        async with stream:
            await stream.send_all(b"greeting ")
            await stream.send_all(b"%d" % sum([len(piece) async for piece in stream]))

    listener = socket.create_server(("127.0.0.1", 0))
    database = f"127.0.0.1:{listener.getsockname()[1]}"
    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
    await nursery.start(trio.serve_listeners, count, listeners)
    async with proxy([database]).tunnel(database) as stream:
        assert await stream.receive_some() == b"greeting "
        await stream.send_all(random.Random(1).randbytes(3_000_000))
        await stream.send_eof()
        assert await stream.receive_some() == b"3000000"


async def test_a_tunnel_takes_no_more_than_its_far_end_reads(proxy):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        async with proxy([host]).tunnel(host) as stream:
            for _ in range(64):
                with trio.move_on_after(0.3) as waiting:
                    await stream.send_all(bytes(1 << 20))
                if waiting.cancelled_caught:
                    break
    assert waiting.cancelled_caught


async def test_connections_past_the_limit_wait_their_turn(proxy, plain_api, monkeypatch):
    monkeypatch.setattr(proxies, "MOST_CONNECTIONS", 2)
    bench = proxy([plain_api.host()])
    async with bench.tunnel(plain_api.host()), bench.tunnel(plain_api.host()) as second:
        with trio.move_on_after(0.2):
            await bench.get(plain_api.url())
        assert plain_api.seen == []
        await second.aclose()
        assert (await bench.get(plain_api.url())).text == "hello"


@pytest.fixture
def two_places(monkeypatch):
    monkeypatch.setattr(proxies, "MOST_CONNECTIONS", 2)
    monkeypatch.setattr(proxies, "UNUSED_SECONDS", 0.01)


async def test_tunnels_to_a_host_that_hangs_give_way_once_their_clients_have_left(
    proxy, plain_api, two_places
):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        bench = proxy([host, plain_api.host()])
        async with bench.tunnel(host) as first, bench.tunnel(host) as second:
            for waiting in (first, second):
                await waiting.send_all(b"a request")
            await trio.testing.wait_all_tasks_blocked(0.02)
            with trio.move_on_after(0.3):
                await bench.get(plain_api.url())
            assert plain_api.seen == []
        assert (await bench.get(plain_api.url())).text == "hello"


async def test_a_reply_that_is_under_way_does_not_give_way(proxy, plain_api, two_places):
    bench = proxy()
    async with await bench.connect() as events, bench.tunnel(plain_api.host()) as unused:
        await events.send_all(f"GET {plain_api.url('/events')} HTTP/1.1\r\n\r\n".encode())
        assert await events.receive_some()
        for _ in range(3):
            assert (await bench.get(plain_api.url())).text == "hello"
        assert await unused.receive_some() == b""
        assert not plain_api.hung_up.is_set()


@pytest.mark.parametrize("tunnelled", [True, False])
async def test_kept_alive_connections_do_not_starve_the_others(
    proxy, plain_api, monkeypatch, tunnelled
):
    monkeypatch.setattr(proxies, "MOST_CONNECTIONS", 128)
    monkeypatch.setattr(proxies, "UNUSED_SECONDS", 1)
    bench, kept = proxy(), []

    async def ask():
        stream = await bench.connect()
        kept.append(stream)
        if tunnelled:
            await stream.send_all(f"CONNECT {plain_api.host()} HTTP/1.1\r\n\r\n".encode())
            await stream.receive_some()
        await stream.send_all(f"GET {plain_api.url()} HTTP/1.1\r\n\r\n".encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")

    with trio.fail_after(60):
        async with trio.open_nursery() as requests:
            for _ in range(300):
                requests.start_soon(ask)
    for stream in kept:
        await stream.aclose()
    assert len(plain_api.seen) == 300


async def test_it_goes_on_through_the_sandboxs_proxy(proxy, resolver, api, plain_api, monkeypatch):
    secure, plain = api.host("api.example.test"), plain_api.host("other.example.test")
    bench = proxy([secure, plain, plain_api.host()], [secure])
    with ForwardProxy() as outer:
        monkeypatch.setenv("ALL_PROXY", outer.origin.replace("//", "//user:word@"))
        assert (await bench.get(f"https://{secure}/", headers=bench.signed)).text == "hello"
        assert (await bench.get(f"http://{plain}/a")).text == "hello"
        assert (await bench.get(plain_api.url())).text == "hello"
        assert await bench.look_up("unlisted.example.test") == []
        resolver.names["other.example.test"] = ["10.1.2.3"]
        assert await proxy([plain]).look_up("other.example.test") == []
        starts = [head.split(" HTTP/")[0] for head in outer.heads]
        assert starts == [f"CONNECT {secure}", f"GET http://{plain}/a"]
        assert all("Proxy-Authorization: Basic dXNlcjp3b3Jk" in head for head in outer.heads)
        assert api.seen[0].headers["authorization"] == f"Bearer {bench.key}"

        outer.refusal = b"407 Who"
        answer = await proxy().exchange(f"CONNECT {secure} HTTP/1.1\r\n\r\n")
        assert answer.startswith("HTTP/1.1 502 ")
        assert "the sandbox's proxy answered 407" in answer


async def test_a_host_that_is_not_there_is_no_refusal(proxy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        bench = proxy()
        assert "Connection refused" in (await bench.get(f"http://{host}/")).text
    assert "no address" in (await bench.get("http://api.example.test/")).text
    assert (len(bench.notes), bench.events) == (2, [])


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
async def test_on_shared_loopback_only_one_uid_is_served(proxy, plain_api, address):
    for uid in (os.geteuid() + 1, os.geteuid()):
        bench = proxy(only_uid=uid)
        with trio.socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as client:
            await client.connect((address, bench.port))
            if uid == os.geteuid():
                await client.send(f"GET {plain_api.url()} HTTP/1.1\r\n\r\n".encode())
                assert (await client.recv(12)) == b"HTTP/1.1 200"
            else:
                assert await client.recv(12) == b""
                assert f"uid {os.geteuid()} tried" in bench.events[0][1]


async def test_a_server_that_keeps_trying_floods_nothing(proxy):
    bench = proxy([])
    for number in range(60):
        await bench.look_up(f"host{number // 2}.example.test")
    assert len(bench.events) == len(bench.notes) == 21
    assert "no more are reported" in bench.events[-1][1]
    assert "host29.example.test" in bench.denials.cause_of(b"", 0).remedy.values


async def test_the_sandboxs_proxy_is_asked_for_the_port_that_was_judged(
    proxy, plain_api, monkeypatch
):
    listed = plain_api.host("api.example.test")
    with ForwardProxy() as outer:
        monkeypatch.setenv("ALL_PROXY", outer.origin)
        outer.refusal = b"404 Noted"
        await proxy([listed]).get(f"http://{listed}/a", headers={"Host": "api.example.test"})
    assert outer.heads[0].startswith(f"GET http://{listed}/a ")


async def test_slow_lookups_take_none_of_the_daemons_threads(proxy, nursery, monkeypatch):
    """Memory limits and stored state wait for those."""
    answered, crowded, asked = threading.Event(), trio.Event(), []
    token = trio.lowlevel.current_trio_token()

    def unanswered(host, *_, **__):
        asked.append(host)
        if len(asked) >= 8 and not answered.is_set():
            token.run_sync_soon(crowded.set)
        answered.wait(30)
        return []

    monkeypatch.setattr(dialing, "getaddrinfo", unanswered)
    bench = proxy(["*.example.test"])
    for number in range(50):
        nursery.start_soon(bench.look_up, f"h{number}.example.test")
    try:
        with trio.fail_after(30):
            await crowded.wait()
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        assert len(asked) == 8
    finally:
        answered.set()


async def test_an_ipv6_address_and_an_international_name_are_reached(proxy, resolver, plain_api):
    resolver.names["xn--bcher-kva.example.test"] = ["2600::1"]
    bench = proxy([plain_api.host("[::1]"), plain_api.host("xn--bcher-kva.example.test")])
    assert (await bench.get(plain_api.url(name="[::1]"))).text == "hello"
    assert (await bench.get(plain_api.url(name="bücher.example.test"))).text == "hello"
    assert resolver.dialled == ["::1", "2600::1"]
    assert plain_api.seen[0].headers["host"] == plain_api.host("[::1]")


async def test_a_name_with_an_underscore_is_reached(proxy, resolver, plain_api):
    """Compose and Kubernetes give services such names."""
    resolver.names["my_service"] = [PUBLIC]
    host = plain_api.host("my_service")
    assert (await proxy([host]).get(f"http://{host}/")).text == "hello"
    bench = proxy()
    for target in ("/a?", "?b", ""):
        assert (await bench.exchange(f"GET http://{host}{target} HTTP/1.0\r\n\r\n")).endswith(
            "hello"
        )
    assert [each.target for each in plain_api.seen] == ["/", "/a?", "/?b", "/"]
    async with bench.tunnel(host):
        assert not bench.events
