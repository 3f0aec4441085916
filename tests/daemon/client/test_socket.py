"""The clients on `control.sock`, which they reach without httpx."""

import contextlib
import json
import socket
import threading

import pytest
import trio

from paddock_agent.client import AsyncClient, Client, PaddockError
from paddock_protocol import limits
from tests.support.daemon import definition

WHOLE = b'HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\n{"data":[]}'


@pytest.fixture(params=["blocking", "async"])
def perform(request):
    def blocking(directory, method, *args, **options):
        with Client(directory, timeout=5, retry_seconds=0) as client:
            return getattr(client, method)(*args, **options)

    async def in_a_task(directory, method, args, options):
        async with AsyncClient(directory, timeout=5, retry_seconds=0) as client:
            return await getattr(client, method)(*args, **options)

    def under_trio(directory, method, *args, **options):
        return trio.run(in_a_task, directory, method, args, options)

    return blocking if request.param == "blocking" else under_trio


@contextlib.contextmanager
def answering(directory, reply):
    """A stand-in for the daemon that sends these bytes one at a time, and hangs up."""
    (directory / "endpoints.json").write_text(json.dumps({"environmentId": "local"}))
    (directory / "control.token").write_text("token")

    def answer():
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.recv(65536)
            for byte in reply:
                connection.sendall(bytes([byte]))

    with socket.create_server(str(directory / "control.sock"), family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        yield
        thread.join()


def test_a_reply_may_arrive_in_any_pieces(scratch, perform):
    with answering(scratch, WHOLE):
        assert perform(scratch, "list_servers") == []


@pytest.mark.parametrize("reply", [b"", WHOLE[:20], WHOLE[:-1], b"SSH-2.0\r\n"])
def test_a_reply_that_is_cut_or_is_not_http_is_lost(scratch, perform, reply):
    with answering(scratch, reply), pytest.raises(PaddockError) as raised:
        perform(scratch, "list_servers")
    assert raised.value.code == "no_reply"


def test_a_body_over_the_limit_gets_the_daemons_refusal(daemon, perform):
    large = definition("large", command="true", args=["x" * 2 * limits.CONTROL_BODY_BYTES])
    with pytest.raises(PaddockError) as raised:
        perform(daemon.runtime_dir, "create_server", large)
    assert raised.value.status == 413


def test_a_filter_arrives_as_it_was_given(daemon, perform):
    daemon.add_scripted()
    assert perform(daemon.runtime_dir, "get_events", mentions="scripted")
    assert perform(daemon.runtime_dir, "get_events", mentions="scripted&limit=1 \r\n#é") == []
    with pytest.raises(PaddockError) as raised:
        perform(daemon.runtime_dir, "get_events", mentions="\udcff")
    assert raised.value.code == "invalid_request"


def test_a_status_without_usage_measures_no_server(daemon, perform):
    daemon.add_scripted()
    daemon.harness().call("echo", {"text": "start"})
    (measured,) = perform(daemon.runtime_dir, "get_status").servers
    (plain,) = perform(daemon.runtime_dir, "get_status", usage=False).servers
    assert measured.memory_bytes > 0
    assert daemon.api.get("status", params={"unknown": 1}).is_success
    assert (plain.pid, plain.memory_bytes, plain.cpu_seconds) == (measured.pid, None, None)
