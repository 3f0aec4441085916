"""Sites share addresses, so a tunnel to a listed name must not ask for another within it."""

import contextlib
import random
import socket
import ssl

import pytest
import trio

# Never dialled: the `resolver` fixture turns every address into loopback.
PUBLIC = "93.184.216.34"
LISTED, OTHER = "api.example.test", "other.example.test"


@pytest.fixture
async def resolver(resolver):
    resolver.names[LISTED] = [PUBLIC]
    return resolver


@pytest.fixture
async def recorder(nursery):
    """A host that answers, once the client has ended, with all that it was sent."""

    async def start(greeting=b""):
        async def repeat(stream):
            async with stream:
                await stream.send_all(greeting)
                heard = b"".join([piece async for piece in stream])
                await stream.send_all(heard)

        listener = socket.create_server(("127.0.0.1", 0))
        host = f"{LISTED}:{listener.getsockname()[1]}"
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        await nursery.start(trio.serve_listeners, repeat, listeners)
        return host

    return start


def hello_for(name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def in_records(hello, size):
    parts = [hello[at : at + size] for at in range(5, len(hello), size)]
    return b"".join(hello[:3] + len(part).to_bytes(2) + part for part in parts)


async def answer_to(bench, host, *pieces):
    """None if the connection is reset."""
    async with bench.tunnel(host) as stream:
        with contextlib.suppress(trio.BrokenResourceError):
            for piece in pieces:
                await stream.send_all(piece)
                await trio.testing.wait_all_tasks_blocked()
            await stream.send_eof()
            return b"".join([piece async for piece in stream])


async def test_tls_reaches_the_dialled_name_and_no_other_at_its_address(proxy, api):
    bench = proxy([api.host(LISTED)])
    url = api.url(name=LISTED)
    assert (await bench.get(url)).text == "hello"
    async with bench.tunnel(api.host(LISTED)) as stream:
        with pytest.raises(trio.BrokenResourceError):
            await trio.SSLStream(stream, bench.trust, server_hostname=OTHER).do_handshake()
    assert bench.events == [
        ("egress.denied", f"a connection to {api.host(LISTED)} named another host, {OTHER}")
    ]


@pytest.mark.parametrize("seed", range(6))
async def test_the_name_is_found_however_the_hello_is_cut(proxy, recorder, seed):
    chance, host = random.Random(seed), await recorder()
    bench = proxy([host])
    for name in (LISTED, LISTED.upper(), None, OTHER):
        hello = in_records(hello_for(name), chance.randrange(20, 600))
        cuts = sorted({1, *chance.choices(range(1, len(hello)), k=4)})
        pieces = [hello[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert (await answer_to(bench, host, *pieces) == hello) == (name != OTHER)


@pytest.mark.parametrize(
    "flaw",
    [
        lambda hello: b"\x15\x03\x01\x00\x02\x01\x5a" + hello,
        lambda hello: hello[:-9],
        lambda hello: hello.replace(b"other", b"oth\0r"),
        lambda hello: hello.replace(b"other", b"oth`r"),
        lambda hello: hello.replace(b"other", b"oth\xffr"),
        lambda hello: hello[:5] + b"\x02" + hello[6:],
        lambda hello: b"\x16\x03\x01\x00\x00" * 14_000 + hello,
    ],
)
async def test_a_hello_that_cannot_be_read_is_not_sent_on(proxy, recorder, flaw):
    host = await recorder()
    bench = proxy([host])
    assert await answer_to(bench, host, flaw(hello_for(OTHER))) is None
    assert bench.events == [
        ("egress.denied", f"a connection to {host} began with a malformed name or hello")
    ]


@pytest.mark.parametrize("opening", [b"SSH-2.0-x\r\n", b"\x16\x01\x00\x00query", b"\x16", b""])
async def test_other_protocols_pass(proxy, recorder, opening):
    host = await recorder()
    assert await answer_to(proxy([host]), host, opening) == opening


async def test_a_host_may_speak_first(proxy, recorder):
    host = await recorder(b"220 ready")
    async with proxy([host]).tunnel(host) as stream:
        heard = b""
        with trio.fail_after(30):
            while not heard.endswith(b"220 ready"):
                heard += await stream.receive_some()


async def test_an_address_or_an_unlimited_network_serves_any_name(proxy, recorder):
    host, hello = await recorder(), hello_for(OTHER)
    address = host.replace(LISTED, "127.0.0.1")
    assert await answer_to(proxy([address]), address, hello) == hello
    assert await answer_to(proxy(None), host, hello) == hello


async def test_each_request_to_port_80_is_judged(proxy, resolver, plain_api):
    resolver.ports[80] = plain_api.server_port
    async with proxy([LISTED]).tunnel(f"{LISTED}:80") as stream:
        for name in (LISTED, OTHER):
            await stream.send_all(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        await stream.send_all(b"GET / HTTP/1.0\r\n\r\n")
        answers = b"".join([piece async for piece in stream])
    assert answers.startswith(b"HTTP/1.1 200 ")
    assert b"helloHTTP/1.1 403 " in answers
    assert [each.headers["host"] for each in plain_api.seen] == [LISTED]


async def test_http2_without_tls_passes_on_port_80(proxy, resolver, recorder):
    resolver.ports[80] = int((await recorder()).partition(":")[2])
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    assert await answer_to(proxy([LISTED]), f"{LISTED}:80", preface) == preface
