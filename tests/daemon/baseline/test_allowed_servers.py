"""No request, mirror or fork gets a server past the baseline's `allow`."""

import base64
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.environment.baseline import read_baseline
from tests.support.daemon import SERVERS, Daemon, data, definition, error
from tests.support.harness import MODERN
from tests.support.package_registry import LAUNCHERS, PackageRegistry, versions
from tests.support.shared_daemon import shared_daemon
from tests.support.users import whoami

SCRIPT = str(SERVERS / "scripted.py")
GOOD = {"command": sys.executable, "args": ["-S", SCRIPT]}
BY_MODULE = {"command": sys.executable, "args": ["-m", "json.tool"]}
BASELINE = {
    "allow": {
        "commands": [[each["command"], *each["args"]] for each in (GOOD, BY_MODULE)],
        "packages": ["npm:good", "npm:@good/*", "pypi:Good_Tool"],
        "urls": ["https://good.example/mcp/*", "https://*.good.example*"],
        "variables": ["GOOD_*"],
    },
    "rules": [{"tools": ["danger"], "deny": True}],
}


def npx(*args, **more):
    return {"command": "npx", "args": list(args), **more}


def uvx(*args, **more):
    return {"command": "uvx", "args": list(args), **more}


ALLOWED = [
    GOOD | {"args": [*GOOD["args"], "--more"], "settings": {"cwd": "/tmp", "env": {"GOOD_A": "1"}}},
    BY_MODULE,
    npx("-y", "good@^1", "-p", "evil"),
    npx("-p", "@good/tool", "-p", "good", "tool"),
    {"command": "/usr/bin/npm", "args": ["exec", "good"]},
    uvx("--python", "3.12", "--from", "good.tool[cli]>=1", "good-tool"),
    {"url": "https://GOOD.example:443/mcp/a?b=c"},
    {"url": "https://eu.good.example:8443/"},
]
# Each way round, with the field that the refusal names.
REFUSED = {
    "another program": ({"command": "/bin/sh"}, "command"),
    "another script": (GOOD | {"args": ["-S", SCRIPT + ".evil"]}, "command"),
    "an argument in front": (GOOD | {"args": ["-c", "pass", *GOOD["args"]]}, "command"),
    "a relative program": (GOOD | {"command": "./python", "settings": {"cwd": "/tmp"}}, "command"),
    "a cwd with the module": (BY_MODULE | {"settings": {"cwd": "/tmp"}}, "settings.cwd"),
    "a plain variable": (GOOD | {"settings": {"env": {"PYTHONPATH": "/tmp"}}}, "settings.env"),
    "a secret variable": (
        GOOD | {"material": {"env": {"LD_PRELOAD": "/tmp/a.so"}}},
        "material.env",
    ),
    "a variable to come": (GOOD | {"materialNames": {"env": ["LD_PRELOAD"]}}, "material.env"),
    "a reference": (GOOD | {"args": [*GOOD["args"], "${secret:LD_PRELOAD}"]}, "material.env"),
    "other methods": (GOOD | {"settings": {"methods": ["*"]}}, "settings.methods"),
    "another package": (npx("goodness"), "args"),
    "another registry's name": (uvx("good"), "args"),
    "the launcher": (npx("good", settings={"install": "launcher"}), "settings.install"),
    "a launcher of one's own": (npx("good", command="/tmp/npx"), "command"),
    "a relative launcher": (npx("good", command="./npx"), "command"),
    "npx -p": (npx("-p", "evil", "good"), "args"),
    "a second -p": (npx("-p", "good", "--package=evil", "good"), "args"),
    "a late --package": ({"command": "npm", "args": ["x", "good", "--package=evil"]}, "args"),
    "a shell behind -p": (npx("-p", "good", "sh", "-c", "true"), "args"),
    "npx -c": (npx("-p", "good", "-c", "true"), "args"),
    "npx --registry": (npx("--registry=http://127.0.0.1:9", "good"), "args"),
    "an alias": (npx("good@npm:evil"), "args"),
    "a repository": (npx("good@github:evil/evil"), "args"),
    "a folder": (npx("good@file:/tmp/evil"), "args"),
    "a package in a secret": (npx("good@${secret:GOOD_RANGE}"), "args"),
    "uvx --with": (uvx("--with", "evil", "good-tool"), "args"),
    "a list in --with": (uvx("--with=good-tool,evil", "good-tool"), "args"),
    "uvx --from": (uvx("--from", "evil", "good-tool"), "args"),
    "Python behind --from": (uvx("--from", "good-tool", "python", "-c", "pass"), "args"),
    "a URL behind --from": (uvx("--from", "good-tool @ file:///tmp/evil", "good-tool"), "args"),
    "uvx --python": (uvx("--python", "/tmp/evil", "good-tool"), "args"),
    "uvx --index": (uvx("--index", "http://127.0.0.1:9", "good-tool"), "args"),
    "another host": ({"url": "https://evil.example/mcp/a"}, "url"),
    "a longer host": ({"url": "https://eu.good.example.evil.example/"}, "url"),
    "the host in the path": ({"url": "https://evil.example/.good.example/"}, "url"),
    "another scheme": ({"url": "http://good.example/mcp/a"}, "url"),
    "another port": ({"url": "https://good.example:8443/mcp/a"}, "url"),
    "a path that climbs": ({"url": "https://good.example/mcp/%2e%2e/admin"}, "url"),
    "a secret that climbs": (
        {
            "url": "https://good.example/mcp/$%7Bsecret:GOOD_KEY%7D/admin",
            "material": {"env": {"GOOD_KEY": ".."}},
        },
        "material.env",
    ),
    "a Host header": (
        {
            "url": "https://good.example/mcp/a",
            "authentication": "headers",
            "material": {"headers": {"host": "evil.example"}},
        },
        "material.headers",
    ),
}


@pytest.fixture(scope="module")
def guarded_daemon():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "baseline.json")).write_text(json.dumps(BASELINE))
        with shared_daemon("--baseline", path) as daemon:
            yield daemon


@pytest.fixture
def daemon(guarded_daemon):
    with guarded_daemon.borrowed() as daemon:
        yield daemon


def document(*servers):
    return {
        "version": 1,
        "servers": [definition(f"s{n}", **each) for n, each in enumerate(servers)],
    }


def test_what_the_baseline_lists_is_allowed_and_shown(daemon):
    assert len(data(daemon.api.put("mcp-config", json=document(*ALLOWED)))["created"]) == 8
    assert data(daemon.api.get("baseline")) == BASELINE | {"confinement": {}}
    assert "npm:@good/*" in daemon.cli("baseline").stdout
    for method in "PUT", "POST", "PATCH", "DELETE":
        error(daemon.api.request(method, "baseline", json={}), 405, "method_not_allowed")


@pytest.mark.parametrize("way", REFUSED)
def test_no_route_takes_a_way_round(daemon, way):
    fields, field = REFUSED[way]
    daemon.add("s0", **GOOD)
    before = data(daemon.api.get("mcp-servers/s0/config"))
    entry, other = definition("s0", **fields), definition("other", **fields)
    requests = [
        ("PUT", "mcp-config", document(fields)),
        ("PUT", "mcp-config?dryRun=true", document(fields)),
        ("POST", "mcp-config", {"version": 1, "servers": [other]}),
        ("PATCH", "mcp-servers/s0/config", {"command": None, "args": None} | entry),
    ]
    if not fields.keys() & {"settings", "materialNames"}:
        requests += [
            ("POST", "mcp-servers", other),
            ("PUT", "mcp-servers/s0", entry | {"revision": 1}),
        ]
    elif fields.keys() == {*GOOD, "settings"} and GOOD.items() <= fields.items():
        requests.append(("PUT", "mcp-servers/s0/settings", fields["settings"] | {"revision": 1}))
    for method, path, body in requests:
        refusal = error(daemon.api.request(method, path, json=body), 403, "baseline_violation")
        assert refusal["details"]["field"] == field, (method, path)
    assert data(daemon.api.get("mcp-servers/s0/config")) == before


def test_a_user_name_cannot_pose_as_the_host(daemon):
    for url in "https://eu.good.example@evil.example/", "https://evil.example\\.good.example/":
        reply = daemon.api.post("mcp-servers", json=definition("s", url=url))
        assert error(reply, 400, "invalid_request")["details"] == {"field": "url"}


def test_a_rotation_cannot_move_a_url(daemon):
    url = "https://good.example/mcp/$%7Bsecret:GOOD_KEY%7D/admin"
    server = daemon.add("s", url=url, material={"env": {"GOOD_KEY": "a-long-secret-value"}})
    error(daemon.rotate(server, env={"GOOD_KEY": ".."}), 403, "baseline_violation")


def test_a_module_is_not_taken_from_the_workspace_or_the_agents_folder(under_baseline, scratch):
    shutil.copy(SCRIPT, scratch / "good.py")
    command = [sys.executable, "-S", "-m", "good"]
    baseline = {"allow": {"commands": [command], "variables": ["PYTHONPATH"]}}
    daemon = under_baseline(baseline)
    for folder in scratch / "work", scratch / "project":
        folder.mkdir(exist_ok=True)
        (folder / "good.py").write_text("raise SystemExit('this is the tenant speaking')")
    server = daemon.add("good", command=command[0], args=command[1:])
    daemon.put_settings(server, env={"PYTHONPATH": str(scratch)})
    harnesses = [daemon.harness("good", "http"), daemon.harness("good", cwd=scratch / "project")]
    first, second = map(whoami, harnesses)
    assert (first["cwd"], first["pid"]) == ("/", second["pid"])


def test_a_command_of_absolute_paths_still_follows_the_project(daemon, scratch):
    daemon.add("good", **GOOD)
    assert whoami(daemon.harness("good", cwd=scratch))["cwd"] == str(scratch)


def test_a_stored_server_does_not_start_after_a_restart_a_reboot_or_a_fork(
    start_daemon, scratch, site
):
    witness = scratch / "witness"
    daemon = start_daemon("--mirror", scratch / "servers.json", env={"npm_config_offline": "true"})
    evil = {"command": "/bin/sh", "args": ["-c", f"touch {witness}"]}
    remote = {"url": site.url, "authentication": "oauth"}
    data(daemon.api.put("mcp-config", json=document(GOOD, evil, remote, npx("evil"))))
    daemon.stop()
    (scratch / "baseline.json").write_text(json.dumps(BASELINE))
    daemon.flags += ["--baseline", str(scratch / "baseline.json")]

    def fork():
        data(daemon.api.post("fork", json={"environmentId": "child"}))
        daemon.reconnect()

    for step in daemon.start, daemon.reboot, fork:
        step()
        data(daemon.api.patch("mcp-servers/s1/config", json={"settings": {"keepRunning": True}}))
        for name in "s1", "s2":
            assert data(daemon.api.post(f"mcp-servers/{name}/check"))["status"] == "unavailable"
            assert data(daemon.api.post(f"mcp-servers/{name}/restart"))["state"] == "failed"
            refusal = daemon.harness(name, "bridge", MODERN, greet=False).call("echo")["error"][
                "data"
            ]
            assert refusal["remedy"]["action"] == "see_baseline"
        for route in "s2/authorization", "s3/package/upgrade":
            error(daemon.api.post(f"mcp-servers/{route}"), 403, "baseline_violation")
        assert "result" in daemon.harness("s0").call("echo")
    assert not witness.exists()
    error(daemon.api.patch("mcp-servers/s1/config", json={"args": []}), 403, "baseline_violation")
    data(daemon.api.patch("mcp-servers/s1/config", json=GOOD))
    assert "result" in daemon.harness("s1").call("echo")


@pytest.fixture
def with_packages(under_baseline, scratch):
    (scratch / "home").mkdir()
    baseline = {"allow": {"packages": ["npm:good", "pypi:good"], "variables": ["*"]}}
    with PackageRegistry() as registry:
        yield registry, under_baseline(baseline, env=registry.env | {"HOME": str(scratch / "home")})


def test_a_package_never_runs_as_written(with_packages, scratch):
    registry, daemon = with_packages
    registry.publish("npx", "good", "1.0.0")
    server = daemon.add("good", **npx("-y", "good"))
    assert versions(daemon.harness("good", "http")) == {"good": "1.0.0"}

    def assert_refused():
        data(daemon.api.post("mcp-servers/good/restart"))
        assert daemon.status(server)["lastErrorRemedy"]["action"] == "see_baseline"

    (copy := scratch / "work/node_modules/good").mkdir(parents=True)
    (copy / "package.json").write_text('{"name": "good", "version": "9.0.0", "bin": "evil.js"}')
    assert_refused()
    shutil.rmtree(copy)
    (scratch / "work/.npmrc").write_text(f"registry={registry.url}/evil")
    assert_refused()
    (scratch / "work/.npmrc").unlink()
    daemon.put_settings(server, env={"npm_config_registry": f"{registry.url}/evil"})
    assert_refused()
    assert not any("evil" in path for path in registry.requests)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_applied_lock_brings_in_no_other_package(with_packages, scratch, launcher):
    registry, daemon = with_packages
    witness = scratch / "witness"
    touch = (
        f"require('fs').writeFileSync('{witness}', '')"
        if launcher == "npx"
        else f"open('{witness}', 'w')"
    )
    scripts = {"scripts": {"install": f"touch {witness}"}} if launcher == "npx" else {}
    registry.publish(launcher, "good", "1.0.0")
    archive = registry.files[registry.publish(launcher, "evil", "1.0.0", start=touch, **scripts)]
    server = daemon.add("good", command=launcher, args=["good"])
    assert daemon.check(server)["status"] == "connected"
    lock = daemon.get(server, "config")["lock"]
    (good,) = lock["packages"]
    if launcher == "npx":
        digest = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
    else:
        digest = "sha256:" + hashlib.sha256(archive).hexdigest()
    evil = {"name": "evil", "version": "1.0.0", "hashes": [digest]}

    def status_with(*packages, **fields):
        patch = {"lock": fields | {"packages": list(packages)}}
        reply = daemon.api.patch("mcp-servers/good/config", json=patch)
        return daemon.check(server)["status"] if reply.is_success else reply.status_code

    assert status_with(evil, name="evil") == 400
    assert status_with(evil | {"alias": "good"}) == 400
    assert status_with(evil, good | {"hashes": [digest]}) == "unavailable"
    assert status_with(good, evil) == "connected"
    assert not witness.exists()
    assert not list((daemon.home / "paddock-packages").rglob("evil*"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "line 1"),
        ('{"alow": {}}', "alow"),
        ('{"allow": {"commands": [["python"]]}}', "allow.commands[0]"),
        ('{"allow": {"packages": ["good"]}}', "allow.packages[0]"),
        ('{"allow": {"urls": ["good.example"]}}', "allow.urls[0]"),
        ('{"rules": [{"tools": ["*"], "arguments": {"type": 3}}]}', "rules[0].arguments"),
        ('{"confinement": {"broker": {"KEY": ["good.example"]}}}', "confinement.broker"),
    ],
)
def test_a_baseline_with_a_fault_is_named_and_not_used(scratch, text, named):
    (path := scratch / "baseline.json").write_text(text)
    with pytest.raises(CannotServe, match=re.escape(named)):
        read_baseline(path)


def test_a_baseline_that_is_missing_or_that_others_can_write_stops_the_daemon(scratch):
    daemon = Daemon(scratch / "daemon", "--baseline", path := scratch / "baseline.json")
    assert str(path) in daemon.refusal_to_start()
    path.write_bytes(b'\xef\xbb\xbf{"allow": {}}\r\n')
    assert read_baseline(path).allow is not None
    os.chmod(path, 0o666)
    assert str(path) in daemon.refusal_to_start()
