import contextlib
import re
import socket

import httpx
import pytest

from tests.support.oauth_provider import ProtectedServer, Provider, consent
from tests.support.shared_daemon import shared_daemon
from tests.support.terminal import running


@pytest.fixture(scope="module")
def reserved():
    """A port that nothing else will be given, and on which the CLI can still listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()


@pytest.fixture(scope="module")
def lasting_daemon(reserved):
    with shared_daemon("--oauth-redirect-uri", f"http://127.0.0.1:{reserved[1]}/back") as daemon:
        yield daemon


@pytest.fixture
def provider(daemon):
    with Provider() as provider, ProtectedServer(provider) as server:
        daemon.add("notes", url=server.url, authentication="oauth")
        yield provider


@contextlib.contextmanager
def logging_in(daemon):
    """The waiting command, and where the provider sends the browser."""
    with running(daemon, "login", "notes") as process:
        yield process, consent(next(u.strip() for u in process.stdout if u.startswith("http")))


def visit(url):
    return httpx.get(url, trust_env=False).status_code


def test_login_by_callback_and_logout(daemon, paddock, provider):
    with logging_in(daemon) as (process, redirect):
        process.stdin.close()
        assert visit(redirect.replace("state=", "state=x")) == 400
        assert visit(redirect) == 200
        assert process.wait() == 0
        printed = process.stdout.read() + process.stderr.read()
    assert "Logged in to notes." in printed
    assert not any(secret[-20:-1] in printed for secret in provider.secrets)
    assert paddock("call", "notes", "read").stdout == "read\n"
    assert "revoke it at the provider" in paddock("logout", "notes").stdout
    assert "paddock login notes" in paddock("check", "notes", status=1).stdout


def test_login_by_pasting_while_the_port_is_taken(daemon, paddock, provider, reserved):
    with socket.create_server(reserved), logging_in(daemon) as (process, redirect):
        _, complaints = process.communicate(f"something else\n  {redirect}#_=_ \r\n")
    assert process.returncode == 0, complaints
    assert "cannot listen" in complaints
    assert "paste the whole address" in complaints
    paddock("check", "notes")


def test_with_no_way_for_the_redirect_to_arrive_login_gives_up(daemon, provider, reserved):
    with socket.create_server(reserved):
        result = daemon.cli("login", "notes")
    assert result.returncode == 1
    assert "no address was pasted" in result.stderr


@pytest.mark.parametrize(("advertised", "status"), [(True, 1), (False, 0)])
def test_a_redirect_without_iss_is_reported_as_such(daemon, provider, advertised, status):
    provider.sends_iss = False
    provider.metadata = {"authorization_response_iss_parameter_supported": advertised}
    with logging_in(daemon) as (process, redirect):
        _, complaints = process.communicate(redirect)
    assert process.returncode == status, complaints


@pytest.mark.parametrize(
    ("iss", "genuine"), [("iss={}", True), ("iss={}/other-tenant", False), ("", False)]
)
def test_a_refusal_is_quoted_only_if_the_provider_made_it(daemon, provider, iss, genuine):
    provider.denies = True
    with logging_in(daemon) as (process, redirect):
        pasted = re.sub("iss=[^&]*", iss.format(provider.issuer), redirect)
        _, complaints = process.communicate(pasted)
    assert process.returncode == 1
    assert ("access_denied (The user said no)" in complaints) == genuine
    assert ("`iss`" in complaints) != genuine


def test_a_refusal_is_quoted_though_the_issuer_is_not_where_the_browser_went(daemon, provider):
    provider.denies = True
    elsewhere = provider.origin.replace("127.0.0.1", "localhost")
    provider.metadata = {"authorization_endpoint": f"{elsewhere}/authorize"}
    with logging_in(daemon) as (process, redirect):
        assert "The user said no" in process.communicate(redirect)[1]


def test_login_says_how_to_turn_oauth_on(daemon, paddock):
    daemon.add("plain", url="http://127.0.0.1:9/mcp")
    assert "paddock edit plain --auth oauth" in paddock("login", "plain", status=1).stderr
