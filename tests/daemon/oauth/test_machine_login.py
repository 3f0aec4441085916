"""The grant client_credentials, with which the daemon logs in by itself."""

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.daemon import data, error
from tests.support.harness import refusal_of, text_of
from tests.support.oauth_provider import Provider, login

SECRET = "machine-s3cret-0123456789"
MACHINE = {"grant": "client_credentials"}


@pytest.fixture
def add(daemon, provider, site):
    provider.clients["robot"] = SECRET

    def add(secret=SECRET, scopes=None, **overrides):
        client = {"clientId": "robot"} | ({"scopes": scopes} if scopes else {})
        fields = {"authentication": "oauth", "oauth": client, "material": {"clientSecret": secret}}
        server = daemon.add("notes", url=site.url, **fields)
        daemon.put_settings(server, oauth=MACHINE | overrides)
        return server

    return add


def pem_of(key):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


def test_it_logs_in_during_a_run_and_many_calls_share_a_renewal(daemon, add, provider, site):
    provider.metadata = {"authorization_endpoint": None, "code_challenge_methods_supported": None}
    site.scope = "read"
    server = add()
    data(daemon.api.post("runs", json={}), 201)
    harness = daemon.harness("notes")
    assert text_of(harness.call("read")) == "read"
    provider.revoke()
    calls = [harness.send_call("read") for _ in range(20)]
    assert {text_of(harness.response(call)) for call in calls} == {"read"}
    form = {"grant_type": "client_credentials", "scope": "read", "resource": site.url}
    assert provider.token_requests == [form, form]
    assert daemon.get(server)["revision"] == 2
    assert not any(secret in daemon.log for secret in (SECRET, *provider.secrets))


@pytest.mark.parametrize(
    ("make_key", "offered", "used"),
    [
        (lambda: ec.generate_private_key(ec.SECP384R1()), None, "ES384"),
        (lambda: rsa.generate_private_key(65537, 2048), ["ES256", "PS256"], "PS256"),
        (ed25519.Ed25519PrivateKey.generate, None, "EdDSA"),
    ],
)
def test_a_private_key_signs_and_is_never_sent(daemon, add, provider, make_key, offered, used):
    key = make_key()
    provider.public_keys["robot"] = key.public_key()
    provider.metadata = {"token_endpoint_auth_signing_alg_values_supported": offered}
    server = add(pem_of(key), keyId="first", tokenEndpointAuthMethod="client_secret_post")
    assert daemon.check(server)["status"] == "connected"
    (form,) = provider.token_requests
    header = jwt.get_unverified_header(form["client_assertion"])
    assert (header["alg"], header["kid"], "client_secret" in form) == (used, "first", False)


@pytest.mark.parametrize(
    "wrong", ["another-secret", "-----BEGIN PRIVATE KEY-----\nAAAA", '{"kty": "EC", "d": "x"}']
)
def test_a_wrong_secret_or_key_is_mended_by_a_rotation(daemon, add, provider, wrong):
    server = add(wrong)
    assert daemon.check(server)["status"] == "authentication-required"
    assert daemon.status(server)["lastErrorRemedy"]["action"] == "renew_credentials"
    assert bool(provider.token_requests) == (wrong == "another-secret")
    data(daemon.rotate(server, clientSecret=SECRET))
    assert daemon.check(server)["status"] == "connected"


@pytest.mark.parametrize("scopes", [None, ["read"]])
def test_it_asks_for_another_scope_unless_the_scopes_are_given(daemon, add, provider, site, scopes):
    site.scope, site.write_scope = "read", "write"
    add(scopes=scopes)
    reply = daemon.harness("notes").call("write")
    asked = [form["scope"] for form in provider.token_requests]
    if scopes:
        assert (refusal_of(reply), asked) == ("mcp_authentication_required", ["read"])
    else:
        assert (text_of(reply), asked) == ("write", ["read", "read write"])


def test_the_secret_goes_to_no_provider_but_the_given_or_the_first(daemon, add, provider, site):
    with Provider() as other:
        server = add(issuer=other.issuer)
        assert daemon.check(server)["status"] == "unavailable"
        assert provider.token_requests == []

        daemon.put_settings(server, oauth=MACHINE)
        harness = daemon.harness("notes")
        site.metadata, site.write_scope = {"authorization_servers": [other.issuer]}, "write"
        assert refusal_of(harness.call("write")) == "mcp_unavailable"
        assert other.token_requests == []


def test_a_persons_grant_does_not_pass_for_the_machines(daemon, add, provider):
    server = add(grant="authorization_code")
    login(daemon, server)
    daemon.put_settings(server, oauth=MACHINE)
    assert daemon.check(server)["status"] == "connected"
    assert provider.token_requests[-1]["grant_type"] == "client_credentials"
    begun = daemon.api.post("mcp-servers/notes/authorization")
    error(begun, 409, "mcp_oauth_not_configured")


def test_one_command_adds_it_and_needs_a_client(daemon, provider, site, scratch):
    key = ec.generate_private_key(ec.SECP256R1())
    provider.public_keys["robot"] = key.public_key()
    (scratch / "key.pem").write_text(pem_of(key), newline="\r\n")
    words = "add", "notes", site.url, "--grant", "client_credentials"
    words += "--private-key", f"file:{scratch}/key.pem"
    assert "oauth.clientId" in daemon.cli(*words).stderr
    added = daemon.cli(*words, "--client-id", "robot")
    assert (added.returncode, "paddock login" in added.stdout + added.stderr) == (0, False)
    assert daemon.cli("call", "notes", "read").stdout == "read\n"
