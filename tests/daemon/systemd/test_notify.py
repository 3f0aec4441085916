"""Readiness and the watchdog, against a real notify socket."""

import contextlib
import socket

import pytest

from tests.support.waiting import PATIENCE


@pytest.fixture(params=["path", "abstract"])
def manager(request, scratch):
    """A listening socket, and the variables that lead to it."""
    address = ("@" if request.param == "abstract" else "") + str(scratch / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address.replace("@", "\0"))
        listener.settimeout(PATIENCE)
        yield listener, {"NOTIFY_SOCKET": address}


def waiting_messages(listener):
    messages = []
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            messages.append(listener.recv(256))
    listener.settimeout(PATIENCE)
    return messages


def test_ready_comes_when_the_daemon_serves_and_stopping_when_it_stops(manager, start_daemon):
    listener, env = manager
    daemon = start_daemon(env=env)
    assert listener.recv(256) == b"READY=1"
    assert daemon.status()["servers"] == []
    assert daemon.stop() == 0
    assert waiting_messages(listener) == [b"STOPPING=1"]


def test_the_watchdog_is_fed_again_and_again(manager, start_daemon):
    listener, env = manager
    start_daemon(env=env | {"WATCHDOG_USEC": "900000"})
    assert sorted(listener.recv(256) for _ in range(4)) == [b"READY=1", *[b"WATCHDOG=1"] * 3]


def test_the_watchdog_of_another_process_is_not_fed(manager, start_daemon):
    listener, env = manager
    daemon = start_daemon(env=env | {"WATCHDOG_USEC": "1000", "WATCHDOG_PID": "1"})
    daemon.status()
    daemon.stop()
    assert waiting_messages(listener) == [b"READY=1", b"STOPPING=1"]


def test_a_missing_notify_socket_is_logged_and_does_no_harm(start_daemon, scratch):
    daemon = start_daemon(env={"NOTIFY_SOCKET": str(scratch / "absent")})
    assert daemon.status()["servers"] == []
    assert "cannot send READY=1 to NOTIFY_SOCKET" in daemon.log


def test_sockets_meant_for_another_process_are_left_alone(start_daemon):
    daemon = start_daemon(env={"LISTEN_PID": "1", "LISTEN_FDS": "2"})
    assert daemon.status()["servers"] == []
