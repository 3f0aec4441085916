"""Generated requests against a live daemon: no 500, and no reply off the OpenAPI document.

A generated command or URL is stored, but never started or contacted. Each request meets a world
that is made anew after any change, so no operation that reaches a server finds a generated one.
"""

import copy
import sys

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from openapi_spec_validator import OpenAPIV31SpecValidator
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from paddock_protocol import operations
from paddock_protocol.operations import CATALOG
from paddock_protocol.package_commands import read_command
from tests.support.daemon import SERVERS, data, definition, deny
from tests.support.governing import approvals, held_call, set_rules
from tests.support.harness import MODERN
from tests.support.oauth_provider import ProtectedServer, Provider, callback_of, consent
from tests.support.shared_daemon import shared_daemon

EXAMPLES = 30
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class World:
    """A stdio server with pins, one that cannot start and one behind OAuth, all checked."""

    def __init__(self, daemon, remote):
        self.daemon, self.remote = daemon, remote
        self.document = daemon.api.get("http://paddock/openapi.json").json()
        self.schema = schemathesis.openapi.from_dict(self.document)
        self.servers = None

    def prepare(self, operation):
        daemon = self.daemon
        for holder in daemon.status()["lock"]["holders"]:
            daemon.api.delete(f"{holder['kind']}s/{holder['id']}")
        if data(daemon.api.get("mcp-servers")) != self.servers:
            self._populate()
        self.ids = {"environmentId": daemon.endpoints["environmentId"]}
        if "{leaseId}" in operation.path:
            self.ids["leaseId"] = data(daemon.api.post(operation.path.split("/")[-2]), 201)["id"]
        if "{tokenId}" in operation.path:
            request = {"name": "metrics", "role": "read"}
            self.ids["tokenId"] = data(daemon.api.post("tokens", json=request), 201)["id"]
        if "{approvalId}" in operation.path or "{callId}" in operation.path:
            self.ids["approvalId"] = self.ids["callId"] = self._held_call()

    def _held_call(self):
        daemon = self.daemon
        if not approvals(daemon):
            set_rules(daemon, self.servers[0], {"tools": ["echo"], "ask": True})
            daemon.harness("local", "http", MODERN, greet=False).send_call("echo")
        return held_call(daemon)["id"]

    def _populate(self):
        daemon = self.daemon
        data(daemon.api.put("mcp-config", json={"version": 1, "servers": []}))
        script = ["-S", str(SERVERS / "scripted.py")]
        local = daemon.add("local", command=sys.executable, args=script, toolPolicy=deny("danger"))
        daemon.put_settings(local, pinTools=True)
        broken = daemon.add("broken", command="/nonexistent", material={"env": {"KEY": "value"}})
        remote = daemon.add("remote", url=self.remote.url, authentication="oauth")
        for server in (local, broken, remote):
            daemon.check(server)
        self.servers = data(daemon.api.get("mcp-servers"))

    def operation(self, operation):
        return self.schema[operation.path][operation.method]

    def send(self, operation, case):
        daemon = self.daemon
        response = case.call(
            base_url=daemon.endpoints["controlUrl"],
            headers={"Authorization": f"Bearer {daemon.token('control')}"},
            proxies={"http": "", "all": ""},
            timeout=60,
        )
        assert response.status_code != 500, response.text
        case.validate_response(response, checks=CHECKS)
        if operation is operations.FORK and response.status_code == 200:
            daemon.reconnect()
        elif operation.body:
            self._assert_nothing_generated_is_running()
        return response

    def _assert_nothing_generated_is_running(self):
        ours = {(server["id"], server["revision"]) for server in self.servers}
        for server in self.daemon.status()["servers"]:
            if (server["id"], server["revision"]) not in ours:
                at_rest = ("idle", "disabled", "suspended")
                assert server["state"] in at_rest or server.get("missing"), server


def never_keep_running(body):
    """That setting would have the daemon start a generated command."""
    if isinstance(body, dict):
        body.pop("keepRunning", None)
        body = list(body.values())
    for inner in body if isinstance(body, list) else ():
        never_keep_running(inner)


@pytest.fixture(scope="module")
def world():
    with (
        Provider() as provider,
        ProtectedServer(provider) as remote,
        shared_daemon("--control-listen", "127.0.0.1:0") as daemon,
    ):
        yield World(daemon, remote)


def test_the_document_is_valid_and_has_the_whole_catalog(world):
    OpenAPIV31SpecValidator(world.document).validate()
    paths = world.document["paths"]
    routes = {f"{verb.upper()} {path}" for path in paths for verb in paths[path]}
    assert routes == {operation.route for operation in CATALOG}


@pytest.mark.parametrize("operation", CATALOG, ids=lambda operation: operation.name)
def test_generated_requests(world, operation):
    modes = [world.operation(operation).as_strategy(generation_mode=m) for m in GenerationMode]
    takes_input = operation.body or operation.query

    @settings(
        max_examples=EXAMPLES if takes_input else 4,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(modes), st.sampled_from([0, 1, 2, None]))
    def send(case, target):
        world.prepare(operation)
        if target is not None:
            server = world.servers[target]
            real = world.ids | {"serverId": server["id"]}
            case.path_parameters = {name: real[name] for name in case.path_parameters}
            if isinstance(case.body, dict) and type(case.body.get("revision")) is int:
                case.body["revision"] = server["revision"]
            if operation is operations.PATCH_CONFIG and isinstance(case.body, dict):
                case.body.pop("etag", None)
            if operation is operations.UPDATE_RULES and isinstance(case.body, dict):
                case.body["version"] = world.daemon.get(server, "rules")["version"]
        never_keep_running(case.body)
        # Generated keys repeat, and a request with a used key would never reach its handler.
        if case.headers:
            case.headers.pop("Idempotency-Key", None)
        # A stream has no end at which to judge it.
        if isinstance(case.query, dict):
            case.query.pop("follow", None)
        world.send(operation, case)

    send()


def test_a_reply_off_its_schema_would_be_noticed(world):
    world.prepare(operations.GET_HEALTH)
    document = copy.deepcopy(world.document)
    document["components"]["schemas"]["Health"]["required"].append("absent")
    case = schemathesis.openapi.from_dict(document)["/healthz"]["GET"].Case()
    with pytest.raises(
        BaseExceptionGroup, check=lambda group: "absent" in str(group.exceptions[0])
    ):
        world.send(operations.GET_HEALTH, case)


def add_locked_server(daemon):
    """It has had two locks, neither of which is ever installed."""
    server = daemon.add("packaged", command="npx", args=["notes"], enabled=False)
    lock = {"ecosystem": "npm", "name": "notes", "request": read_command("npx", ["notes"]).digest}
    for version in "1.0.0", "2.0.0":
        packages = [{"name": "notes", "version": version, "hashes": ["sha512-AAAA"]}]
        patch = {"lock": lock | {"version": version, "packages": packages}}
        data(daemon.api.patch("mcp-servers/packaged/config", json=patch))
    return server


def body_that_works(world, operation, server):
    path = f"mcp-servers/{server['id']}"
    match operation:
        case operations.CREATE_SERVER:
            return definition("new", command="true", args=["x"], material={"env": {"A": "b"}})
        case operations.UPDATE_SERVER:
            return server
        case operations.UPDATE_SETTINGS:
            return world.daemon.get(server, "settings")
        case operations.UPDATE_CONFINEMENT:
            return world.daemon.get(server, "confinement")
        case operations.ROTATE_CREDENTIALS:
            return {"material": {"env": {"KEY": "another value"}}}
        case operations.UPDATE_RULES:
            return world.daemon.get(server, "rules") | {"rules": [{"tools": ["*"], "record": True}]}
        case operations.TRY_RULES:
            return {"tool": "danger"}
        case operations.DECIDE_APPROVAL:
            return {"decision": "deny", "reason": "no"}
        case operations.APPROVE_PINS:
            return {"digest": world.daemon.get(server, "pins")["digest"]}
        case operations.APPLY_CONFIG:
            return data(world.daemon.api.get("mcp-config"))
        case operations.ADD_SERVERS:
            return {"version": 1, "servers": [definition("new", command="true", rules=[])]}
        case operations.PATCH_CONFIG:
            return {"settings": {"pinTools": None}, "confinement": {"processes": 8}}
        case operations.CREATE_TOKEN:
            return {"name": "metrics", "role": "read"}
        case operations.UPGRADE_PACKAGE:
            return {"undo": True, "dryRun": True}
        case operations.FORK:
            return {"environmentId": "forked-" + server["id"]}
        case operations.COMPLETE_AUTHORIZATION:
            start = data(world.daemon.api.post(f"{path}/authorization"))
            return callback_of(consent(start["authorizationUrl"]))
    return {}


@pytest.mark.parametrize("operation", CATALOG, ids=lambda operation: operation.name)
def test_a_success_of_each_operation(world, operation):
    """Generated input is mostly refused, and would leave some replies unseen."""
    world.prepare(operation)
    name = "remote" if "authorization" in operation.name else "local"
    name = "broken" if operation is operations.ROTATE_CREDENTIALS else name
    [server] = (each for each in world.servers if each["name"] == name)
    if "package" in operation.name:
        server = add_locked_server(world.daemon)
    ids = world.ids | {"serverId": server["id"]}
    parts = {"path_parameters": {key: ids[key] for key in ids if key in operation.path}}
    if operation.body:
        parts |= {
            "body": body_that_works(world, operation, server),
            "media_type": "application/json",
        }
    response = world.send(operation, world.operation(operation).Case(**parts))
    assert response.status_code == operation.status, response.text
