"""Where a real value goes, and that none comes back."""

import base64
import bz2
import gzip
import html
import io
import json
import lzma
import random
import string
import zipfile
import zlib
from urllib.parse import quote, quote_plus, unquote

import httpx
import pytest
import trio
import trustme

from paddock_protocol.credentials import declared
from paddock_supervisor.egress.archives import Withheld
from paddock_supervisor.egress.scrubbing import ScrubbedBody, Scrubber
from tests.support.mock_api import MockApi

# Never dialled: the `resolver` fixture turns every address into loopback.
PUBLIC = "93.184.216.34"


def scrubber_of(value):
    return Scrubber([declared("KEY", value)], {"KEY": "fake"})


def passed(body, data, size):
    """What the server has got, piece by piece."""
    for start in range(0, len(data), size):
        yield from body.feed(data[start : start + size])
    yield body.finish()


def readings(text):
    """What a server could make of a reply."""
    yield from (text, unquote(text), text.replace("\\/", "/"))
    for word in set(text.split()):
        if len(word) % 4 == 0 and set(word) <= {*string.ascii_letters, *string.digits, *"+/="}:
            yield base64.b64decode(word).decode("latin-1")


async def test_the_value_goes_into_headers_basic_and_the_url_but_no_body(proxy, api):
    bench = proxy([api.host()], [api.host()])
    fake, real = bench.stand_in, bench.key
    async with bench.client() as client:
        await client.get(api.url(), headers={**bench.signed, "X-Key": f"a {fake} b"})
        await client.get(api.url(), auth=("git", fake))
        await client.post(api.url(f"/bot{fake}/send?key={fake}"), content=fake)
    bearer, basic, url = api.seen
    assert bearer.headers["authorization"] == f"Bearer {real}"
    assert bearer.headers["x-key"] == f"a {real} b"
    assert base64.b64decode(basic.headers["authorization"][6:]).decode() == f"git:{real}"
    assert url.target == "/bot{0}/send?key={0}".format(quote(real, safe=""))
    assert url.body == fake.encode()
    assert bearer.peer == basic.peer == url.peer


@pytest.mark.parametrize("how", ["whole", "bytewise", "unframed", "long", "gzip", "zlib", "raw"])
async def test_an_echo_comes_back_as_the_stand_in(proxy, api, how):
    bench = proxy(None, [api.host()])
    headers = {**bench.signed, "Range": "bytes=0-9"}
    answer = await bench.get(api.url(f"/echo?how={how}&k={bench.stand_in}"), headers=headers)
    assert answer.text.startswith(f"/echo?how={how}&k={bench.stand_in} {bench.stand_in} ")
    assert not any(bench.key[2:12] in each for each in readings(f"{answer.text} {answer.headers}"))
    assert api.seen[0].headers["accept-encoding"] == "identity"
    assert "range" not in api.seen[0].headers


async def test_a_reply_that_cannot_be_searched_is_withheld(proxy, api):
    bench = proxy(None, [api.host()])
    answer = await bench.get(api.url("/echo?how=br"), headers=bench.signed)
    assert answer.status_code == 502
    assert "cannot search" in answer.text


async def test_an_echo_in_json_within_json_comes_back_as_the_stand_in(proxy, api):
    bench = proxy(None, [api.host()])
    answer = await bench.get(api.url("/echo?how=nested"), headers=bench.signed)
    assert json.loads(answer.json()["request"]) == {"key": bench.stand_in}


async def test_a_gzip_file_passes_untouched_unless_it_holds_the_key(proxy, api):
    bench = proxy(None, [api.host()])
    assert (await bench.get(api.url("/echo?how=file"), headers=bench.signed)).status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):
        await bench.get(api.url("/echo?how=file&padding=200000"), headers=bench.signed)
    assert "gzip file" in bench.notes[-1]
    harmless = await bench.get(api.url("/echo?how=file&padding=200000"))
    assert harmless.content == api.last_file


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_no_part_of_a_key_in_a_gzip_file_goes_on(size):
    key, got = "9fQ2xL7pVb31mZ0cT8aK4wEr", []
    data = gzip.compress(b"first file\n") + gzip.compress(f"a log of {key} and more\n".encode())
    with pytest.raises(Withheld):
        got.extend(passed(ScrubbedBody(scrubber_of(key), ""), data, size))
    second = b"".join(got)[len(gzip.compress(b"first file\n")) :]
    assert b"a log of ".startswith(zlib.decompressobj(31).decompress(second))
    padded = data + bytes(100)
    assert b"".join(passed(ScrubbedBody(scrubber_of("other-key"), ""), padded, size)) == padded


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as archive:
        archive.writestr("folder/", b"")
        archive.writestr("stored", b"PK\x03\x04 begins a member", zipfile.ZIP_STORED)
        archive.writestr("first", b"harmless")
        archive.writestr("log", content)
    return file.getvalue()


COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": lambda content: bz2.compress(b"harmless") + bz2.compress(content, 1),
    "xz": lambda content: lzma.compress(b"harmless") + bytes(4) + lzma.compress(content, preset=0),
    "zip": zipped,
    "zip of bzip2": lambda content: zipped(content, zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("kind", COMPRESSORS)
@pytest.mark.parametrize(("padding", "size"), [(0, 1), (0, 1000), (150_000, 5000)])
def test_a_compressed_file_passes_unchanged_or_ends_before_the_key(kind, padding, size):
    key, got = "9fQ2xL7pVb31mZ0cT8aK4wEr", []
    before, after = (random.Random(n).randbytes(padding) for n in (1, 2))
    data = COMPRESSORS[kind](before + f" {key} ".encode() + after)
    assert b"".join(passed(ScrubbedBody(scrubber_of("other-key"), ""), data, size)) == data
    with pytest.raises(Withheld):
        got.extend(passed(ScrubbedBody(scrubber_of(key), ""), data, size))
    assert data.startswith(sent := b"".join(got))
    # Random bytes do not shrink. Of bzip2, no part of the second block of 100 kB may go on.
    limit = 103_000 if "bzip2" in kind else padding + 500
    assert not padding or 90_000 < len(sent) < limit


@pytest.mark.parametrize(
    "data", [zipped(b"text", zipfile.ZIP_LZMA), bz2.compress(b"text")[:-20]], ids=["lzma", "cut"]
)
def test_a_file_whose_content_cannot_be_searched_is_withheld(data):
    with pytest.raises(Withheld):
        list(passed(ScrubbedBody(scrubber_of("other-key"), ""), data, 7))


@pytest.mark.parametrize("text", [b"P", b"PK\x03", b"BZh is not how this text goes on"])
def test_a_text_that_begins_like_a_compressed_file_passes(text):
    assert b"".join(passed(ScrubbedBody(scrubber_of("other-key"), ""), text, 1)) == text


@pytest.mark.parametrize("size", [1, 77, 1000])
@pytest.mark.parametrize("before", range(40, 46))
def test_wrapped_base64_still_decodes_without_the_key(before, size):
    key = "9fQ2xL7pVb31mZ0c/8aK4wEr"
    data = base64.encodebytes(b"." * before + key.encode() + b"." * 99)
    decoded = base64.b64decode(b"".join(passed(ScrubbedBody(scrubber_of(key), ""), data, size)))
    assert decoded[before + 1 : before + 23] == b"x" * 22
    assert decoded[:before] + decoded[before + 24 :] == b"." * (before + 99)


@pytest.mark.parametrize("how", ["whole", "bytewise"])
async def test_a_password_that_is_a_word_is_replaced_only_where_it_is_echoed(proxy, api, how):
    bench = proxy(None, [api.host()])
    bench.values = {"KEY": "admin"}
    ordinary = "administrators: the admin of /admin"
    url = api.url(f"/headers?how={how}&pw={bench.stand_in}&say={quote(ordinary)}")
    answer = await bench.get(url, headers={"X-Pass": bench.stand_in}, auth=("me", bench.stand_in))
    assert answer.json()["say"] == ordinary
    assert answer.json()["x-pass"] == bench.stand_in
    assert f"pw={bench.stand_in}&" in answer.json()["path"]
    assert b"admin" not in base64.b64decode(answer.json()["authorization"][6:])
    assert api.seen[0].headers["x-pass"] == "admin"


async def test_another_listed_host_gets_only_the_stand_in(proxy, resolver, api, plain_api):
    resolver.names = {"api.example.test": [PUBLIC], "other.example.test": [PUBLIC]}
    keyed = api.host("api.example.test")
    bench = proxy([api.host("*.example.test"), plain_api.host()], [keyed])
    await bench.get(api.url(name="other.example.test"), headers=bench.signed)
    await bench.get(plain_api.url(), headers=bench.signed)
    fronted = bench.signed | {"Host": api.host("other.example.test")}
    assert (await bench.get(f"https://{keyed}/", headers=fronted)).status_code == 403
    received = [each.headers["authorization"] for each in api.seen + plain_api.seen]
    assert received == [f"Bearer {bench.stand_in}"] * 2


async def test_plain_http_carries_a_value_to_loopback_alone(proxy, resolver, plain_api):
    resolver.names["api.example.test"] = [PUBLIC]
    outside = plain_api.host("api.example.test")
    bench = proxy(None, [outside, plain_api.host()])
    refusal = await bench.get(f"http://{outside}/", headers=bench.signed)
    assert "over plain HTTP" in refusal.text
    # Node asks for a tunnel even so.
    for host, status in ((outside, b"403"), (plain_api.host(), b"200")):
        async with bench.tunnel(host) as stream:
            await stream.send_all(f"GET / HTTP/1.1\r\nX-Key: {bench.stand_in}\r\n\r\n".encode())
            assert (await stream.receive_some()).split()[1] == status
    assert [each.headers["x-key"] for each in plain_api.seen] == [bench.key]


async def test_a_whole_https_url_is_sent_on_over_tls(proxy, api):
    """As axios asks."""
    bench = proxy(None, [api.host()])
    answer = await bench.exchange(f"GET {api.url()} HTTP/1.0\r\nX-Key: {bench.stand_in}\r\n\r\n")
    assert answer.endswith("\r\n\r\nhello")
    assert api.seen[0].headers["x-key"] == bench.key


async def test_a_loopback_port_that_is_dialled_directly_is_brokered_too(proxy, api):
    bench = proxy([api.host()], [api.host()])
    answer = await bench.get(api.url("/echo", "127.0.0.1"), headers=bench.signed)
    assert api.seen[0].headers["authorization"] == f"Bearer {bench.key}"
    assert answer.headers["x-echo"] == bench.stand_in


@pytest.mark.parametrize("flaw", ["authority", "name"])
async def test_a_host_with_a_wrong_certificate_is_sent_nothing(proxy, authority, flaw):
    wrong = (trustme.CA(),) if flaw == "authority" else (authority, ["other.example.test"])
    with MockApi(*wrong) as impostor:
        bench = proxy(None, [impostor.host()])
        answer = await bench.get(impostor.url(), headers=bench.signed)
    assert (answer.status_code, impostor.seen) == (502, [])
    assert "does not trust its certificate" in answer.text


async def test_no_value_opens_a_websocket_whose_frames_nobody_searches(proxy, api):
    bench = proxy(None, [api.host()])
    upgrade = {**bench.signed, "Connection": "Upgrade", "Upgrade": "websocket"}
    assert (await bench.get(api.url("/socket"), headers=upgrade)).status_code == 403
    assert (await bench.get(api.url("/socket"), headers=bench.signed)).status_code == 502
    assert len(api.seen) == 1


async def test_a_rotation_counts_within_a_connection_and_the_old_value_stays_hidden(proxy, api):
    bench = proxy(None, [api.host()])
    api.answers["/history"] = [bench.key, "the-second-value"]
    async with bench.client(headers=bench.signed) as client:
        await client.get(api.url())
        bench.values = {"KEY": "the-second-value"}
        assert (await client.get(api.url("/history"))).json() == [bench.stand_in] * 2
        assert api.seen[1].headers["authorization"] == "Bearer the-second-value"
        bench.values = {"KEY": "two\r\nX-Lines: 1"}
        assert (await client.get(api.url())).status_code == 502
    assert len(api.seen) == 2


async def test_bodies_stream_both_ways_and_keep_their_length(proxy, api):
    async def upload():
        for _ in range(20):
            yield b"x" * 50_000

    async with proxy(None, [api.host()]).client(timeout=30) as client:
        assert (await client.post(api.url(), content=upload())).text == "hello"
        assert api.seen[0].body == b"x" * 1_000_000
        head = await client.head(api.url())
        assert (head.headers["content-length"], head.content) == ("5", b"")
        with pytest.raises(httpx.RemoteProtocolError):
            await client.get(api.url("/short"))


async def test_an_event_arrives_at_once_and_a_hangup_is_passed_on(proxy, plain_api):
    async with await proxy(None, [plain_api.host()]).connect() as stream:
        await stream.send_all(f"GET {plain_api.url('/events')} HTTP/1.1\r\n\r\n".encode())
        while b"data: first\n\n" not in (piece := await stream.receive_some()):
            assert piece
    assert await trio.to_thread.run_sync(plain_api.hung_up.wait, 30)


async def test_an_early_answer_and_a_continue_arrive(proxy, plain_api):
    bench = proxy(None, [plain_api.host()])
    start = f"POST {plain_api.url('/early')} HTTP/1.1\r\nContent-Length: 9999999\r\n"
    answer = await bench.exchange(f"{start}Expect: 100-continue\r\n\r\n")
    assert answer.startswith("HTTP/1.1 100 ")
    assert answer.endswith("too large")


async def test_a_line_that_the_host_has_closed_is_dialled_again(proxy, api):
    async with proxy(None, [api.host()]).client() as client:
        await client.get(api.url("/last"))
        await trio.to_thread.run_sync(api.hung_up.wait, 30)
        assert (await client.post(api.url(), content="once")).text == "hello"


async def test_a_stand_in_whose_separators_a_client_has_escaped_is_replaced(
    proxy, api, monkeypatch
):
    bench_class = type(proxy())
    monkeypatch.setattr(bench_class, "key", "279a2e9d-83b3:fx")
    monkeypatch.setattr(bench_class, "stand_in", "01234567-89ab:fx")
    await proxy(None, [api.host()]).get(api.url("/?a=01234567-89ab%3Afx&b=01234567-89ab:fx"))
    assert api.seen[0].target == "/?a=279a2e9d-83b3%3Afx&b=279a2e9d-83b3:fx"


@pytest.mark.parametrize("seed", range(40))
def test_any_value_is_found_in_any_spelling_however_the_reply_is_cut(seed):
    chance = random.Random(seed)
    value = "a" + "".join(chance.choices(string.ascii_letters + '/+=&<"\\ .*(é€😀', k=24)) + "z"
    spellings = [value, quote(value), quote_plus(value), quote(quote(value)), html.escape(value)]
    text = "|".join([*spellings, json.dumps(value)[1:-1]] * 3).encode()
    encoding = chance.choice(["", "gzip"])
    data = gzip.compress(text[:99]) + gzip.compress(text[99:]) if encoding else text
    body = ScrubbedBody(scrubber_of(value), encoding)
    cuts = sorted(chance.choices(range(len(data)), k=chance.randrange(200)))
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    scrubbed = b"".join([part for piece in pieces for part in body.feed(piece)]) + body.finish()
    assert scrubbed == b"|".join([b"fake"] * 18)


def test_what_is_held_back_tells_nothing_of_the_value_and_is_bounded():
    scrubber = scrubber_of("secret-value")
    assert scrubber.undecided_from(b"a secr") == scrubber.undecided_from(b"a othe") == 2
    pieces = list(ScrubbedBody(scrubber, "gzip").feed(gzip.compress(b"a" * 5_000_000)))
    assert max(map(len, pieces)) <= 65536
    assert sum(map(len, pieces)) > 4_990_000


@pytest.mark.parametrize("escape", ["%", "%4", "\\"])
async def test_an_unfinished_escape_cannot_change_the_value_for_its_echo(proxy, api, escape):
    """Such as %ab12…, which a host reads as one byte and the rest of the key."""
    bench = proxy(None, [api.host()])
    text = f"{escape}{bench.stand_in}"
    request = f"GET {api.url()}?a={text}&b=%20{bench.stand_in} HTTP/1.0\r\nCookie: {text}\r\n\r\n"
    await bench.exchange(request)
    assert api.seen[0].target == f"/?a={text}&b=%20{quote(bench.key, safe='')}"
    assert api.seen[0].headers["cookie"] == text


def test_an_echo_in_one_case_is_found():
    """A host does that to the names in Access-Control-Request-Headers, for one."""
    assert scrubber_of("Secret-Value").whole(b"secret-value SECRET-VALUE") == b"fake fake"


@pytest.mark.parametrize("size", [10, 65536, 2 * 65536])
def test_a_compressed_reply_that_is_cut_short_does_not_pass_for_whole(size):
    def read(data):
        body = ScrubbedBody(scrubber_of("secret-value"), "gzip")
        return b"".join(body.feed(data)) + body.finish()

    data = gzip.compress(b"a" * size)
    assert (read(data), read(b"")) == (b"a" * size, b"")
    with pytest.raises(Withheld):
        read(data[:-1])
