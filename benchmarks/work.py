"""The calls that are timed. Every answer is compared with what was asked."""

import json
import time

from benchmarks.clients import BadAnswer

MIB = 1024 * 1024

_ECHO = b'{"jsonrpc":"2.0","id":%%d,"method":"tools/call","params":%b}'


def echoes(client, in_flight=1, seconds=0):
    """Keep so many calls in flight. Returns how long each took, and how long all did."""
    params = {"name": "echo", "arguments": {"text": "call number %d"}, **client.common_params}
    template = _ECHO % json.dumps(params, separators=(",", ":")).encode()
    began = time.perf_counter()
    sent_at, durations = {}, []

    def send():
        number = next(client.ids)
        sent_at[number] = time.perf_counter()
        client.send(template % (number, number))

    for _ in range(in_flight):
        send()
    while sent_at:
        for answer in client.receive():
            now, number = time.perf_counter(), answer.get("id")
            if number not in sent_at or _text(answer.get("result")) != f"call number {number}":
                raise BadAnswer(f"echo: {answer!s:.300}")
            durations.append(now - sent_at.pop(number))
            if now < began + seconds:
                send()
    return durations, time.perf_counter() - began


def large_result(client, mib):
    """The seconds until a result of this size has been read and parsed."""
    count = int(mib * MIB)
    began = time.perf_counter()
    result = client.request("tools/call", {"name": "letters", "arguments": {"count": count}})
    seconds = time.perf_counter() - began
    if _text(result) != "x" * count:
        raise BadAnswer(f"letters: {result!s:.300}")
    return seconds


def listing(client, count):
    """The seconds that a listing of this many tools takes."""
    began = time.perf_counter()
    tools = client.request("tools/list", {})["tools"]
    seconds = time.perf_counter() - began
    if len({tool["name"] for tool in tools}) != count:
        raise BadAnswer(f"{len(tools)} tools were listed, not {count}")
    return seconds


def _text(result):
    match result:
        case {"content": [{"text": text}]}:
            return text
    return None
