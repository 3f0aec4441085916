"""The audit trail of a real daemon, across kills, forks and failing disks."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import sys

import psutil

from paddock_protocol import limits
from tests.support.daemon import data, deny, error
from tests.support.governing import assert_no_silent_gap, calls_in_flight, events, set_rules
from tests.support.harness import refusal_of, text_of
from tests.support.waiting import eventually

SECRET = "ghp_0123456789abcdefghijABCDEFGHIJ012345"
HALF_LINE = '{"seq":7,"ti'
# Root reads any file unless it gives that up.
HEEDS_PERMISSIONS = (
    [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
)
# Enough to fill the store several times over. More takes longer, and shows nothing else.
FLOOD = int(os.environ.get("PADDOCK_TEST_FLOOD", "16000"))


def stored(daemon):
    files = (daemon.state_dir / "audit").rglob("*.jsonl")
    return b"".join(path.read_bytes() for path in files)


def call_denied(harness, count, arguments=None):
    """A batch that the policy refuses leaves the same kind of event as any call, and is quick."""
    params = {"name": "danger", "arguments": arguments or {}}
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": params}
    batch = json.dumps([call | {"id": number} for number in range(1000, 2000)]).encode()
    for _ in range(count // 1000):
        harness.write_bytes(batch)
        harness.response(1999)
        harness.inbox.clear()
        harness.lines.clear()


def test_after_a_flood_of_calls_and_a_kill_the_first_change_is_there_and_gaps_are_marked(
    start_daemon,
):
    daemon = start_daemon("--audit-size", 1)
    server = daemon.add_scripted(toolPolicy=deny("danger"))
    harness = daemon.harness(version="2025-03-26")
    call_denied(harness, 1000)
    (seen,) = events(daemon, limit=1)
    call_denied(harness, FLOOD - 1000)
    (last,) = events(daemon, limit=1)
    assert last["seq"] > FLOOD
    daemon.kill()
    daemon.start()
    daemon.put(server)

    assert 2**20 * 0.6 < len(stored(daemon)) <= 2**20
    oldest = events(daemon, order="oldest", limit=2)
    assert [each["type"] for each in oldest] == ["daemon.started", "server.created"]
    assert events(daemon)[:2] == oldest
    with daemon.api.stream(
        "GET", "events", params={"follow": True, "after": seen["seq"]}
    ) as stream:
        entries = map(json.loads, stream.iter_lines())
        resumed = list(itertools.takewhile(lambda e: e["type"] != "server.updated", entries))
    assert_no_silent_gap(resumed, seen["seq"])
    assert resumed[0]["missed"] > FLOOD * 0.6
    killed = resumed[resumed.index(last) + 1]
    assert (killed["type"], killed["missed"], "message" in killed) == ("missed", 1, True)


def test_a_clean_stop_loses_nothing_and_a_change_is_recovered_from_the_database(start_daemon):
    daemon = start_daemon()
    server = daemon.add_scripted()
    harness = daemon.harness()
    assert "result" in harness.call("echo")
    harness.close()
    assert daemon.stop() == 0
    daemon.start()
    assert len(events(daemon, type="tool.called")) == 1
    assert events(daemon, type="missed") == []

    (changes,) = (daemon.state_dir / "audit").rglob("changes-*")
    set_rules(daemon, server, {"tools": ["danger"], "deny": True})
    (change,) = events(daemon, type="rules.updated")
    daemon.kill()
    # As if the kill had come between the database's commit and the trail's write.
    for path in set(changes.parent.glob("changes-*")) - {changes}:
        path.write_bytes(path.read_bytes()[:40])
    for _ in range(2):
        daemon.start()
        (recovered,) = events(daemon, type="rules.updated")
        assert recovered | {"seq": change["seq"]} == change
        daemon.kill()


def test_an_event_tells_who_called_in_which_run_and_who_changed_what(daemon, server):
    run = data(daemon.api.post("runs", json={}), 201)
    harness = daemon.harness()
    assert "result" in harness.call("echo", {"text": "unrecorded"})
    daemon.api.delete(f"runs/{run['id']}")
    assert "result" in harness.call("danger")
    reply = daemon.api.put(
        f"mcp-servers/{server['id']}", json=daemon.get(server) | {"enabled": False, "args": ["x"]}
    )

    during, after = events(daemon, server=server["id"], type="tool.called")
    process = {"client": "test", "uid": os.geteuid(), "pid": harness.process.pid}
    process |= {"parentPid": os.getpid(), "project": os.getcwd()}
    assert during["caller"] == after["caller"] == {"session": after["caller"]["session"], **process}
    assert (during["runs"], "runs" in after, "arguments" in during) == ([run["id"]], False, False)
    assert events(daemon, run=run["id"], tool="e*", type="tool.*") == [during]
    assert events(daemon, since=after["time"], type="tool.*") == [after]
    (change,) = events(daemon, server=server["id"], type="server.updated")
    author = {"via": "socket", "uid": os.geteuid(), "pid": os.getpid()}
    assert change["by"] == {**author, "requestId": reply.headers["X-Request-Id"]}
    assert change["changes"] == [
        {"field": "args"},
        {"field": "enabled", "before": True, "after": False},
    ]
    assert not any("by" in event for event in events(daemon, server=server["id"], type="process.*"))
    error(daemon.api.get("events", params={"since": "yesterday"}), 400, "invalid_request")


def test_no_credential_is_stored_and_a_fork_keeps_no_event(start_daemon, scratch):
    daemon = start_daemon("--audit-log", scratch / "audit.jsonl")
    server = daemon.add_scripted(material={"env": {"API_TOKEN": SECRET}})
    set_rules(daemon, server, {"tools": ["*"], "record": True}, {"tools": [SECRET], "deny": True})
    harness = daemon.harness()
    for padding in (0, *range(4050, 4100, 7), 100_000):
        assert "result" in harness.call("echo", {"text": "x" * padding + SECRET})
    assert refusal_of(harness.call(SECRET, {SECRET: [{"key": SECRET}]})) == "mcp_tool_denied"

    recorded = [event["arguments"] for event in events(daemon, type="tool.*")]
    assert recorded[0] == {"text": "[redacted]"}
    assert recorded[-1] == {"[redacted]": [{"key": "[redacted]"}]}
    assert max(len(json.dumps(each)) for each in recorded) < 4200
    assert b"tool.called" in stored(daemon)
    assert SECRET[:8].encode() not in stored(daemon) + (scratch / "audit.jsonl").read_bytes()

    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.reconnect()
    assert (events(daemon), stored(daemon)) == ([], b"")
    daemon.kill()
    daemon.start()
    assert [(event["seq"], event["type"]) for event in events(daemon)] == [
        (1, "missed"),
        (2, "daemon.started"),
    ]


def test_the_audit_log_has_every_event_and_is_reopened_on_sighup(start_daemon, scratch):
    log, rotated = scratch / "audit.jsonl", scratch / "audit.jsonl.1"
    log.write_text(HALF_LINE)
    log.chmod(0o600)
    daemon = start_daemon("--audit-log", log)
    daemon.add_scripted()
    harness = daemon.harness()
    assert "result" in harness.call("echo")
    before = events(daemon)
    log.rename(rotated)
    daemon.process.send_signal(signal.SIGHUP)
    eventually(log.exists)
    assert "result" in harness.call("danger")

    after = events(daemon, after=before[-1]["seq"])
    left_by_a_kill, *lines = rotated.read_text().splitlines()
    assert (left_by_a_kill, list(map(json.loads, lines))) == (HALF_LINE, before)
    assert list(map(json.loads, log.read_text().splitlines())) == after
    assert log.stat().st_mode & 0o777 == 0o600
    assert daemon.stop() == 0
    daemon.flags = ["--audit-log", str(scratch / "missing/audit.jsonl")]
    assert "missing/audit.jsonl" in daemon.refusal_to_start()


def test_events_that_cannot_be_written_are_reported_counted_and_written_later(start_daemon):
    daemon = start_daemon()
    daemon.add_scripted(toolPolicy=deny("danger"))
    harness = daemon.harness(version="2025-03-26")
    events(daemon)
    shutil.rmtree(daemon.state_dir / "audit")
    (daemon.state_dir / "audit").touch()

    call_denied(harness, 6000)
    assert text_of(harness.call("echo", {"text": "goes on"})) == "goes on"
    eventually(lambda: events(daemon, type="audit.failed"))
    assert "paddock_events_lost_total 1001\n" in daemon.metrics()
    assert "audit.failed" in daemon.log

    (daemon.state_dir / "audit").unlink()
    eventually(lambda: events(daemon, type="audit.recovered"))
    assert "paddock_events_unwritten 0\n" in daemon.metrics()
    assert stored(daemon).count(b'"tool.') == 5000
    assert_no_silent_gap(events(daemon, order="oldest", limit=10_000))


def test_segments_that_cannot_be_read_are_kept_reported_and_not_numbered_over(start_daemon):
    daemon = start_daemon(launcher=HEEDS_PERMISSIONS)
    daemon.add_scripted(toolPolicy=deny("danger"))
    for name in "abc":
        daemon.add_scripted(name)
    call_denied(daemon.harness(version="2025-03-26"), 2000)
    before = events(daemon)
    daemon.kill()
    segments = list((daemon.state_dir / "audit").rglob("*.jsonl"))
    for segment in segments:
        segment.chmod(0)

    daemon.start()
    (report,) = events(daemon, type="audit.damaged")
    assert report["seq"] > before[-1]["seq"]
    assert any(segment.name in report["message"] for segment in segments)
    assert refusal_of(daemon.harness().call("danger")) == "mcp_tool_denied"
    assert_no_silent_gap(events(daemon))

    for segment in segments:
        segment.chmod(0o600)
    assert events(daemon, order="oldest", after=2, limit=9) == before[2:11]
    assert events(daemon)[: len(before)] == before
    assert_no_silent_gap(events(daemon))


def test_a_call_that_runs_for_long_is_on_the_trail_after_a_kill(start_daemon):
    daemon = start_daemon()
    server = daemon.add_scripted()
    set_rules(daemon, server, {"tools": ["*"], "record": True})
    harness = daemon.harness()
    harness.send_call("hang", {"path": "/a"})
    # Asking the daemon for its events would make it write them.
    eventually(lambda: b'"hang"' in stored(daemon))
    (in_flight,) = calls_in_flight(daemon)
    daemon.kill()
    daemon.start()

    (event,) = events(daemon, tool="hang")
    assert (event["type"], event["callId"]) == ("call.running", in_flight["id"])
    assert (event["arguments"], event["caller"]["pid"]) == ({"path": "/a"}, harness.process.pid)


def test_clients_that_do_not_read_take_little_memory(start_daemon):
    daemon = start_daemon()
    noisy = "import sys; sys.stderr.write(('\\x01' * 1000 + '\\n') * 1000)"
    server = daemon.add("noisy", command=sys.executable, args=["-c", noisy])
    daemon.api.post(f"mcp-servers/{server['id']}/check")
    eventually(lambda: len(daemon.get(server, "logs")) >= 1000)
    set_rules(daemon, daemon.add_scripted(), {"tools": ["danger"], "deny": True, "record": True})
    call_denied(daemon.harness(version="2025-03-26"), 2000, {"text": "x" * 2000})
    process = psutil.Process(daemon.process.pid)
    before = process.memory_info().rss

    paths = "events", f"mcp-servers/{server['id']}/logs"
    for path, follow in itertools.product(paths, ("true", "false")):
        request = (
            f"GET {daemon.api.base_url.path}{path}?follow={follow} HTTP/1.1\r\nHost: paddock\r\n"
            f"Authorization: Bearer {daemon.token('control')}\r\n\r\n"
        )
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(200)]
            for client in clients:
                client.connect(str(daemon.runtime_dir / "control.sock"))
                client.sendall(request.encode())
            for client in clients:
                eventually(lambda each=client: b'"seq"' in each.recv(4096, socket.MSG_PEEK))
            eventually(lambda: process.cpu_percent(0.2) == 0)
            growth = process.memory_info().rss - before
            assert growth < limits.BUFFERED_BYTES / 2, request


def test_a_daemon_that_stops_gives_its_followers_every_event_and_a_clean_end(start_daemon):
    daemon = start_daemon()
    server = daemon.add_scripted()
    harness = daemon.harness()
    follow = {"follow": True}
    with (
        daemon.api.stream("GET", "events", params=follow) as stream,
        daemon.api.stream("GET", f"mcp-servers/{server['id']}/logs", params=follow) as log,
    ):
        harness.send_call("hang")
        assert "result" in harness.call("echo")
        daemon.process.terminate()
        # Reading raises if a stream is cut off before its last chunk.
        followed = list(map(json.loads, stream.iter_lines()))
        log.read()
    assert daemon.process.wait() == 0

    written = sorted(map(json.loads, stored(daemon).splitlines()), key=lambda event: event["seq"])
    assert followed == written
    assert [event["tool"] for event in followed if event["type"] == "tool.called"] == [
        "echo",
        "hang",
    ]
