from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.daemon import Daemon, data, deny, error
from tests.support.harness import refusal_of
from tests.support.waiting import eventually, is_running

SECRET = "the-parents-own-api-key"


def files_holding(directory, *values):
    files = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in files if any(value.encode() in path.read_bytes() for value in values)]


def test_a_clone_of_memory_becomes_another_environment(start_daemon, scratch):
    daemon = start_daemon("--environment=parent", "--mirror", scratch / "mirror.json")
    server = daemon.add_scripted(material={"env": {"KEY": SECRET}}, toolPolicy=deny("danger"))
    daemon.check(daemon.put(server))
    harness, over_http = daemon.harness(follow=True), daemon.harness(face="http")
    waiting = harness.send_call("hang")
    eventually(lambda: daemon.received(method="tools/call"))
    pid, heard = daemon.status(server)["pid"], daemon.received()
    parent_api, parent_tokens = daemon.api, (daemon.token("control"), daemon.token("harness"))
    data(daemon.api.post("runs"), 201)

    forked = data(daemon.api.post("fork", json={"environmentId": "child"}))

    assert not is_running(pid)
    assert daemon.received() == heard
    assert files_holding(scratch, SECRET, *parent_tokens) == []
    assert forked == {"environmentId": "child", "controlToken": daemon.token("control")}
    error(parent_api.get("status"), 401, "unauthorized")
    over_http.write_bytes(b"{}", request_id="old token").join()
    assert over_http.statuses["old token"] == 401
    assert refusal_of(harness.response(waiting)) == "mcp_revision_fenced"
    assert refusal_of(harness.call("echo")) == "mcp_revision_fenced"

    daemon.reconnect()
    (child,) = data(daemon.api.get("mcp-servers"))
    fresh = {"id": child["id"], "environmentId": "child", "credentialConfigured": False}
    assert child == server | fresh
    assert child["id"] != server["id"]
    assert daemon.events() == []
    assert daemon.status()["lock"]["state"] == "free"
    assert daemon.status(child)["sessions"] == 0
    assert daemon.get(child, "credentials") == {"stored": [], "missing": ["KEY"]}
    data(daemon.rotate(child, env={"KEY": "the-childs-own"}))
    assert "result" in daemon.harness().call("echo")


@pytest.mark.own_daemon
def test_a_fork_leaves_the_parents_remote_session_alone(daemon, start_daemon):
    far = start_daemon("--mcp-auth=none", home="far")
    scripted = far.add_scripted()
    daemon.add("remote", url=far.endpoints["mcpUrl"] + "/mcp/scripted")
    daemon.harness("remote")
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.stop()
    assert far.status(scripted)["sessions"] == 1


def test_started_with_its_parents_flags_a_fork_is_still_the_child(start_daemon, scratch):
    (scratch / "token").write_text("the-parents-control-token\n")
    daemon = start_daemon("--environment=parent", "--control-token-file", scratch / "token")
    for name in ("child", "grandchild"):
        forked = data(daemon.api.post("fork", json={"environmentId": name}))
        daemon.reconnect()
    error(daemon.api.post("fork", json={"environmentId": "parent"}), 400, "invalid_request")

    for flag in ("--environment=parent", "--environment=grandchild"):
        daemon.kill()
        daemon.flags[0] = flag
        daemon.start()
        assert daemon.status()["environmentId"] == "grandchild"
        assert daemon.token("control") == forked["controlToken"]


def test_only_a_fork_starts_without_the_token_file(start_daemon, scratch):
    token = scratch / "token"
    token.write_text("the-parents-control-token\n")
    daemon = start_daemon("--environment=parent", "--control-token-file", token)
    daemon.stop()
    token.rename(scratch / "aside")
    assert str(token) in daemon.refusal_to_start()

    (scratch / "aside").rename(token)
    daemon.start()
    forked = data(daemon.api.post("fork", json={"environmentId": "child"}))
    token.unlink()
    daemon.kill()
    daemon.start()
    assert daemon.status()["environmentId"] == "child"
    assert daemon.token("control") == forked["controlToken"]


def test_a_fork_from_a_snapshot_has_the_configuration_and_nothing_else(start_daemon, scratch):
    mirror = scratch / "child" / "mirror.json"
    parent = start_daemon("--environment=parent", "--mirror", mirror, home="parent")
    server = parent.add_scripted(material={"env": {"KEY": SECRET}})
    tokens = parent.token("control"), parent.token("harness")
    parent.stop()

    child = start_daemon("--environment=child", "--mirror", mirror, home="child")

    (seeded,) = data(child.api.get("mcp-servers"))
    assert (seeded["args"], seeded["credentialConfigured"]) == (server["args"], False)
    assert files_holding(scratch / "child", SECRET, *tokens) == []
    old = {"Authorization": f"Bearer {tokens[1]}"}
    url = child.endpoints["mcpUrl"] + "/mcp/scripted"
    assert httpx.post(url, headers=old, trust_env=False).status_code == 401


@pytest.mark.own_daemon
def test_the_database_of_an_unrelated_environment_is_refused_untouched(daemon):
    daemon.stop()
    before = (daemon.state_dir / "paddock.db").read_bytes()
    message = Daemon(daemon.home, "--environment=stranger").refusal_to_start()
    assert "belongs to Environment local" in message
    assert (daemon.state_dir / "paddock.db").read_bytes() == before


@pytest.mark.own_daemon
def test_a_lease_that_races_a_fork_does_not_land_in_the_child(daemon):
    with ThreadPoolExecutor() as pool:
        for turn in range(8):
            forking = pool.submit(daemon.api.post, "fork", json={"environmentId": f"e{turn}"})
            daemon.api.post("runs")
            data(forking.result())
            daemon.reconnect()
            assert daemon.status()["lock"]["state"] == "free"
