"""An OAuth provider on loopback, an MCP server that it protects, and a browser that consents.

    with Provider() as provider, ProtectedServer(provider) as server:
        added = daemon.add("notes", url=server.url, authentication="oauth")
        login(daemon, added)

Every switch is an attribute that may be set at any time, or given to the constructor.
"""

import base64
import hashlib
import secrets
import threading
import time
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit

import httpx
import jwt

from tests.support.daemon import data
from tests.support.oauth_site import NOT_FOUND, Answer, Site
from tests.support.waiting import PATIENCE


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def consent(authorization_url):
    """Play the browser. Returns the URL to which the provider redirects it, without going there."""
    response = httpx.get(authorization_url, trust_env=False)
    assert response.is_redirect, response.text
    return response.headers["Location"]


def callback_of(redirect_url):
    """The body of `PUT S/authorization`."""
    query = query_of(redirect_url)
    return {"state": query["state"], "code": query["code"], "iss": query.get("iss", "")}


def login(daemon, server, browser=consent):
    path = f"mcp-servers/{server['id']}/authorization"
    start = data(daemon.api.post(path))
    return data(daemon.api.put(path, json=callback_of(browser(start["authorizationUrl"]))))


class Token(NamedTuple):
    """`authorization` is the query of the request that the user consented to."""

    authorization: dict
    expires_at: float = float("inf")


class Provider(Site):
    """As strict as the standards allow: a refresh token used twice revokes every token."""

    tenant = ""  # The issuer's path.
    metadata_path = "/.well-known/oauth-authorization-server"
    auth_methods = ("none", "client_secret_basic", "client_secret_post")
    sends_iss = True
    denies = False  # The user says no.
    lifetime = 3600
    issues_refresh_tokens = True
    rotates = True  # If not, a refresh's reply has no refresh token.
    form_encoded = False
    errors_in_200 = False
    refuses_resource = False

    def __init__(self, **switches):
        self.metadata = {}  # Laid over the metadata; None removes a field.
        self.token_reply = {}  # Laid over each token reply.
        self.registration_reply = {}
        self.clients = {}  # By id: the secret, or None.
        self.public_keys = {}  # By client id.
        self.registrations, self.authorizations, self.token_requests = [], [], []
        self.access_tokens, self.refresh_tokens = {}, {}
        self.secrets = set()  # Every code, verifier, token and client secret so far.
        self.replying = threading.Event()  # Cleared, it holds back the token endpoint's replies.
        self.replying.set()
        self._codes, self._spent = {}, set()
        self._lock = threading.Lock()
        super().__init__(**switches)

    def __exit__(self, *_):
        self.replying.set()
        super().__exit__()

    @property
    def issuer(self):
        return self.origin + self.tenant

    @property
    def refreshes(self):
        return [form for form in self.token_requests if form["grant_type"] == "refresh_token"]

    def revoke(self):
        self.access_tokens.clear()
        self.refresh_tokens.clear()

    def scopes_of(self, access_token):
        """None for a token that is not good."""
        token = self.access_tokens.get(access_token)
        if token and token.expires_at > time.time():
            return token.authorization.get("scope", "").split()
        return None

    def answer(self, request):
        endpoint = {
            self.metadata_path: self._describe,
            "/register": self._register,
            "/authorize": self._authorize,
            "/token": self._token,
        }.get(request.path)
        return endpoint(request) if endpoint else NOT_FOUND

    def _describe(self, _):
        metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "registration_endpoint": f"{self.origin}/register",
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": self.auth_methods,
            "authorization_response_iss_parameter_supported": self.sends_iss,
        }
        return Answer(200, _overlaid(metadata, self.metadata))

    def _register(self, request):
        asked = request.json
        self.registrations.append(asked)
        client_id = secrets.token_hex(8)
        public = asked["token_endpoint_auth_method"] == "none"
        self.clients[client_id] = None if public else self._mint("secret")
        client = asked | {"client_id": client_id, "client_secret": self.clients[client_id]}
        return Answer(201, _overlaid(client, self.registration_reply))

    def _authorize(self, request):
        query = request.query
        self.authorizations.append(query)
        if query["client_id"] not in self.clients or query["code_challenge_method"] != "S256":
            return self._error("invalid_request")
        outcome = {"state": query["state"]} | ({"iss": self.issuer} if self.sends_iss else {})
        if self.denies:
            outcome |= {"error": "access_denied", "error_description": "The user said no"}
        else:
            outcome["code"] = self._mint("code")
            self._codes[outcome["code"]] = query
        return Answer(302, headers={"Location": f"{query['redirect_uri']}?{urlencode(outcome)}"})

    def _token(self, request):
        with self._lock:
            answer = self._grant(request)
            self.token_requests.append(request.form)
        self.replying.wait(PATIENCE)
        return answer

    def _grant(self, request):
        form = request.form
        client_id = self._authenticate(request)
        if not client_id:
            return self._error("invalid_client", 401)
        if form["grant_type"] == "client_credentials":
            token = self._mint("access")
            self.access_tokens[token] = Token(form, time.time() + self.lifetime)
            return self._encoded(200, {"access_token": token, "expires_in": self.lifetime})
        refreshing = form["grant_type"] == "refresh_token"
        asked = self._take_refresh_token(form) if refreshing else self._take_code(form)
        if not asked or asked["client_id"] != client_id:
            return self._error("invalid_grant")
        if form.get("resource") != (None if self.refuses_resource else asked.get("resource")):
            return self._error("invalid_target")
        reply = {"access_token": self._mint("access"), "token_type": "bearer"}
        self.access_tokens[reply["access_token"]] = Token(asked, time.time() + self.lifetime)
        if self.issues_refresh_tokens and (self.rotates or not refreshing):
            reply["refresh_token"] = self._mint("refresh")
            self.refresh_tokens[reply["refresh_token"]] = Token(asked)
        return self._encoded(
            200, _overlaid(reply | {"expires_in": self.lifetime}, self.token_reply)
        )

    def _authenticate(self, request):
        form = request.form
        if assertion := form.get("client_assertion"):
            client_id = jwt.decode(assertion, options={"verify_signature": False})["sub"]
            algorithms = ["RS256", "PS256", "ES256", "ES384", "EdDSA"]
            jwt.decode(assertion, self.public_keys[client_id], algorithms, audience=self.issuer)
            return client_id
        if header := request.headers["Authorization"]:
            if "client_id" in form or "client_secret" in form:
                return None
            pair = base64.b64decode(header.removeprefix("Basic ")).decode()
            method, (client_id, secret) = "client_secret_basic", map(unquote_plus, pair.split(":"))
        else:
            client_id, secret = form.get("client_id"), form.get("client_secret")
            method = "none" if secret is None else "client_secret_post"
        known = method in self.auth_methods and (client_id, secret) in self.clients.items()
        return client_id if known else None

    def _take_code(self, form):
        self.secrets.add(form["code_verifier"])
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        proof = (base64.urlsafe_b64encode(digest).decode().rstrip("="), form["redirect_uri"])
        asked = self._codes.pop(form["code"], None)
        return (
            asked if asked and proof == (asked["code_challenge"], asked["redirect_uri"]) else None
        )

    def _take_refresh_token(self, form):
        if form["refresh_token"] in self._spent:
            self.revoke()
        if self.rotates:
            self._spent.add(form["refresh_token"])
        token = self.refresh_tokens.get(form["refresh_token"])
        return token and token.authorization

    def _mint(self, kind):
        self.secrets.add(value := f"{kind}/{secrets.token_urlsafe(18)}+")
        return value

    def _error(self, code, status=400):
        return self._encoded(200 if self.errors_in_200 else status, {"error": code})

    def _encoded(self, status, fields):
        if self.form_encoded:
            headers = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
            return Answer(status, urlencode(fields).encode(), headers)
        return Answer(status, fields)


class ProtectedServer(Site):
    """A 2025-11-25 server with sessions. Its tools `read` and `write` answer with their names."""

    metadata_path = "/.well-known/oauth-protected-resource/mcp"
    names_metadata = True  # Whether the challenge says where the metadata is.
    scope = ""  # What every request needs, and a 401 names.
    write_scope = ""  # What the tool `write` needs besides.
    guards = None  # The methods that need a token, if not all.

    def __init__(self, provider, **switches):
        self.provider = provider
        self.metadata = {}  # Laid over the metadata; None removes a field.
        self.calls = []  # The tools that have run.
        super().__init__(**switches)

    @property
    def url(self):
        return f"{self.origin}/mcp"

    def answer(self, request):
        if request.path == self.metadata_path:
            metadata = {"resource": self.url, "authorization_servers": [self.provider.issuer]}
            return Answer(200, _overlaid(metadata, self.metadata))
        if request.path != "/mcp":
            return NOT_FOUND
        message = request.json if request.body else {}
        if objection := self._objection(request, message):
            return objection
        if "id" not in message:
            return Answer({"POST": 202, "DELETE": 204, "GET": 405}[request.method])
        reply = {"jsonrpc": "2.0", "id": message["id"], **self._serve(message)}
        return Answer(200, reply, {"Mcp-Session-Id": "session"} if "result" in reply else {})

    def _objection(self, request, message):
        if self.guards is not None and message.get("method") not in self.guards:
            return None
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        scopes = self.provider.scopes_of(token)
        if scopes is None:
            return self._challenge(401, error="invalid_token" if token else "", scope=self.scope)
        writes = message.get("params", {}).get("name") == "write"
        for needed in (self.scope, self.write_scope if writes else ""):
            if not set(needed.split()) <= set(scopes):
                return self._challenge(403, error="insufficient_scope", scope=needed)
        return None

    def _challenge(self, status, **parameters):
        if self.names_metadata:
            parameters["resource_metadata"] = self.origin + self.metadata_path
        listed = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
        return Answer(status, headers={"WWW-Authenticate": f"Bearer {listed}".strip()})

    def _serve(self, message):
        match message["method"]:
            case "initialize":
                hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
                return {"result": hello | {"serverInfo": {"name": "protected", "version": "1"}}}
            case "tools/list":
                tools = [{"name": n, "inputSchema": {"type": "object"}} for n in ("read", "write")]
                return {"result": {"tools": tools}}
            case "tools/call":
                self.calls.append(name := message["params"]["name"])
                return {"result": {"content": [{"type": "text", "text": name}]}}
        return {"error": {"code": -32601, "message": "Method not found"}}


def _overlaid(fields, changes):
    return {name: value for name, value in (fields | changes).items() if value is not None}
