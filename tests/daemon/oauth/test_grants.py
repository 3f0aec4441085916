"""A grant's life in a real daemon: refresh, revocation, races and restarts."""

import shutil
import subprocess
import time
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.daemon import data
from tests.support.harness import refusal_of, text_of
from tests.support.oauth_provider import login
from tests.support.oauth_site import Answer
from tests.support.waiting import eventually


@pytest.fixture
def harness(daemon, server):
    login(daemon, server)
    harness = daemon.harness("notes")
    assert text_of(harness.call("read")) == "read"
    return harness


@pytest.fixture
def refreshing(provider, harness):
    """The id of a call whose refresh the provider has granted, but not yet answered."""
    provider.replying.clear()
    provider.access_tokens.clear()
    call = harness.send_call("read")
    eventually(lambda: provider.refreshes)
    return call


def refresh_token_on_disk(daemon, provider):
    stored = b"".join(path.read_bytes() for path in daemon.state_dir.iterdir() if path.is_file())
    return [*provider.refresh_tokens][-1].encode() in stored


@pytest.mark.own_daemon
def test_many_401s_during_a_run_cause_one_refresh(daemon, site, provider, server, harness):
    data(daemon.api.post("runs", json={}), 201)
    provider.access_tokens.clear()
    calls = [harness.send_call("read") for _ in range(50)]
    assert [text_of(harness.response(call)) for call in calls] == ["read"] * 50
    assert (len(provider.refreshes), len(site.calls)) == (1, 51)
    assert daemon.get(server)["revision"] == 2

    daemon.kill()
    daemon.start()
    provider.access_tokens.clear()
    assert text_of(daemon.harness("notes").call("read")) == "read"
    assert len(provider.refreshes) == 2


def test_an_expired_token_is_replaced_before_it_is_sent(daemon, site, provider, server):
    provider.lifetime = 1
    login(daemon, server)
    provider.lifetime = 3600
    [(expired, token)] = provider.access_tokens.items()
    eventually(lambda: time.time() > token.expires_at)
    assert daemon.check(server)["status"] == "connected"
    assert f"Bearer {expired}" not in [r.headers["Authorization"] for r in site.requests]


@pytest.mark.parametrize("refreshable", [True, False])
def test_check_and_status_name_an_ended_grant(daemon, provider, server, refreshable):
    provider.issues_refresh_tokens = refreshable
    login(daemon, server)
    harness = daemon.harness("notes", follow=True)
    assert text_of(harness.call("read")) == "read"
    provider.revoke()
    refused = harness.call("read")
    assert refusal_of(refused) == "mcp_authentication_required"
    assert refused["error"]["data"]["remedy"] == {"action": "login", "server": "notes"}
    status, check = daemon.status(server), daemon.check(server)
    assert status["state"] == check["status"] == "authentication-required"
    for message in (status["lastError"], check["message"]):
        assert "has expired or was revoked" in message
        assert "paddock" not in message
    assert status["lastErrorRemedy"] == {"action": "login", "server": "notes"}
    assert status["revision"] == 2

    login(daemon, server)
    assert text_of(harness.call("read")) == "read"
    assert daemon.status(server)["state"] == "running"


def test_a_provider_that_is_down_loses_nothing(daemon, provider, server, harness):
    provider.faults["/token"] = Answer(502)
    provider.access_tokens.clear()
    assert refusal_of(harness.call("read")) == "mcp_unavailable"
    check = daemon.check(server)
    assert check["status"] == "unavailable"
    assert "answered HTTP 502" in check["message"]
    provider.faults.clear()
    assert text_of(harness.call("read")) == "read"


def test_a_server_that_refuses_every_token_costs_one_refresh(site, provider, harness):
    site.faults["/mcp"] = Answer(401)
    assert refusal_of(harness.call("read")) == "mcp_authentication_required"
    assert len(provider.refreshes) == 1


@pytest.mark.parametrize("change", ["logout", "url", "scopes", "deletion"])
@pytest.mark.own_daemon
def test_a_racing_refresh_brings_no_credential_back(
    daemon, site, provider, server, harness, refreshing, change
):
    path = f"mcp-servers/{server['id']}"
    {
        "logout": lambda: daemon.api.delete(f"{path}/authorization"),
        "url": lambda: daemon.put(server, url=f"{site.url}?v=2"),
        "scopes": lambda: daemon.put(server, oauth={"scopes": ["other"]}),
        "deletion": lambda: daemon.api.delete(path),
    }[change]()
    assert refusal_of(harness.response(refreshing)) == "mcp_revision_fenced"
    provider.replying.set()
    assert daemon.stop() == 0
    assert not refresh_token_on_disk(daemon, provider)
    daemon.start()
    assert not any(each["credentialConfigured"] for each in data(daemon.api.get("mcp-servers")))
    assert site.calls == ["read"]


def test_a_refresh_outlives_a_put_that_keeps_the_grant(daemon, provider, server, refreshing):
    daemon.put(server, name="renamed")
    provider.replying.set()
    assert daemon.check(server)["status"] == "connected"
    assert len(provider.refreshes) == 1


@pytest.mark.own_daemon
def test_a_refresh_under_way_at_the_stop_is_stored(daemon, provider, server, refreshing):
    daemon.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.process.wait(1.5)
    provider.replying.set()
    assert daemon.process.wait(10) == 0
    assert refresh_token_on_disk(daemon, provider)
    daemon.start()
    assert daemon.check(server)["status"] == "connected"
    assert len(provider.refreshes) == 1


@pytest.mark.own_daemon
def test_a_fork_hangs_up_on_its_parents_refresh(daemon, provider, refreshing):
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    to_provider = (("127.0.0.1", urlsplit(provider.issuer).port), "ESTABLISHED")
    eventually(
        lambda: to_provider not in [(c.raddr, c.status) for c in psutil.net_connections()],
        timeout=10,
    )
    provider.replying.set()
    assert daemon.stop() == 0
    assert not refresh_token_on_disk(daemon, provider)


@pytest.mark.own_daemon
def test_a_hung_refresh_does_not_hold_up_the_stop(daemon, refreshing):
    assert daemon.stop() == 0


@pytest.mark.parametrize("revoked", [False, True])
@pytest.mark.own_daemon
def test_the_stop_is_clean_though_ending_a_session_needs_a_refresh(
    daemon, provider, server, harness, revoked
):
    provider.access_tokens.clear()
    if revoked:
        provider.revoke()
    assert daemon.stop() == 0
    daemon.start()
    assert daemon.check(server)["status"] == ("authentication-required" if revoked else "connected")


def test_logging_out_of_a_copy_leaves_the_original_logged_in(start_daemon, scratch, site, provider):
    provider.metadata["revocation_endpoint"] = f"{provider.origin}/revoke"
    original = start_daemon()
    server = original.add("notes", url=site.url, authentication="oauth")
    login(original, server)
    shutil.copytree(original.state_dir, scratch / "copy/state")
    copy = start_daemon(home="copy")
    assert copy.get(server)["credentialConfigured"]
    asked = len(provider.requests)
    assert not data(copy.api.delete("mcp-servers/notes/authorization"))["credentialConfigured"]
    assert len(provider.requests) == asked
    provider.access_tokens.clear()
    assert text_of(original.harness("notes").call("read")) == "read"
