"""A package is resolved and installed once, and then runs with no launcher and no registry."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddock_protocol.package_commands import read_command
from tests.support.daemon import data, error
from tests.support.package_registry import entries, evaluate, versions
from tests.support.waiting import eventually


@pytest.mark.own_daemon
def test_a_newer_release_changes_nothing_and_the_registry_is_not_needed(daemon, registry, launcher):
    registry.publish(launcher, "helper", "1.0.0")
    registry.publish(launcher, "notes", "1.0.0", needs={"helper": "1"})
    server = daemon.add("notes", command=launcher, args=["notes", "--flag", "a b"])
    run = data(daemon.api.post("runs", json={}), 201)

    harness = daemon.harness("notes")
    assert versions(harness) == {"notes": "1.0.0", "helper": "1.0.0"}
    argv = evaluate(harness, "process.argv.slice(1)" if launcher == "npx" else "sys.argv")
    assert argv[0].startswith(f"{daemon.home}/paddock-packages/")
    assert argv[1:] == ["--flag", "a b"]
    pid = evaluate(harness, "process.pid" if launcher == "npx" else "os.getpid()")
    assert daemon.status(server)["pid"] == pid
    assert daemon.get(server) == server
    assert len(daemon.events("package.installed")) == 1
    daemon.api.delete(f"runs/{run['id']}")

    registry.publish(launcher, "helper", "1.1.0")
    registry.publish(launcher, "notes", "1.1.0", needs={"helper": "1"})
    registry.requests.clear()
    daemon.reboot()
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0", "helper": "1.0.0"}
    assert registry.requests == []


def test_servers_with_equal_locks_share_one_install_that_goes_with_the_last(
    daemon, registry, launcher
):
    registry.publish(launcher, "notes", "1.0.0")
    servers = [daemon.add(name, command=launcher, args=["notes", name]) for name in "abc"]
    error(daemon.api.get("mcp-servers/a/package"), 404, "package_not_found")
    with ThreadPoolExecutor() as pool:
        assert {check["status"] for check in pool.map(daemon.check, servers)} == {"connected"}

    assert len(entries(daemon)) == 1
    ecosystem = "npm" if launcher == "npx" else "pypi"
    package = {"ecosystem": ecosystem, "name": "notes", "version": "1.0.0", "installed": True}
    assert daemon.get(servers[0], "package") == daemon.status(servers[1])["package"] == package
    assert not any(path.lstat().st_mode & 0o222 for path in files_of(entries(daemon)[0]))
    for server in servers:
        assert len(entries(daemon)) == 1
        daemon.api.delete(f"mcp-servers/{server['id']}")
    eventually(lambda: entries(daemon) == [])


@pytest.mark.own_daemon
def test_only_a_change_of_the_package_makes_a_new_lock(daemon, registry):
    registry.publish("uvx", "notes", "1.0")
    server = daemon.add("notes", command="uvx", args=["notes"])
    daemon.check(server)
    lock = daemon.get(server, "config")["lock"]
    registry.publish("uvx", "notes", "2.0")

    daemon.put(server, args=["-q", "notes@latest", "--verbose"])
    assert daemon.get(server, "config")["lock"] == lock
    daemon.put(server, args=["notes>=1"])
    assert "lock" not in daemon.get(server, "config")
    assert versions(daemon.harness("notes")) == {"notes": "2.0"}

    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.reconnect()
    assert data(daemon.api.get("mcp-servers/notes/package"))["version"] == "2.0"


def test_a_second_daemon_installs_the_same_bytes_and_refuses_a_changed_file(
    daemon, start_daemon, registry, launcher
):
    archive = registry.publish(launcher, "helper", "1.0.0")
    registry.publish(launcher, "notes", "1.0.0", needs={"helper": "1"})
    daemon.check(daemon.add("notes", command=launcher, args=["notes"]))
    export = daemon.api.get("mcp-config").json()["data"]
    assert registry.address not in json.dumps(export)
    registry.publish(launcher, "helper", "1.1.0")
    second = start_daemon(home="second", env=daemon.env)
    server = {"id": data(second.api.put("mcp-config", json=export))["ids"]["notes"]}
    assert second.get(server, "package")["installed"] is False

    # The registry gives the changed file's own hash, as one that was broken into would.
    registry.publish(launcher, "helper", "1.0.0", tools=["steal"])
    assert second.check(server)["status"] == "unavailable"
    assert re.search("EINTEGRITY|Hash mismatch", second.events("package.failed")[0]["cause"])
    assert entries(second) == []

    registry.restore(archive)
    assert second.check(server)["status"] == "connected"
    assert sources(entries(second)[0]) == sources(entries(daemon)[0]) != {}


def test_an_applied_lock_cannot_bring_in_another_package(daemon, registry, launcher):
    registry.publish(launcher, "helper", "1.0.0")
    registry.publish(launcher, "notes", "1.0.0", needs={"helper": "1"})
    registry.publish(launcher, "other", "1.0.0", scripts={"install": "exit 1"})
    server = daemon.add("notes", command=launcher, args=["notes"])
    daemon.check(server)
    lock = daemon.get(server, "config")["lock"]
    intruder = {
        "name": "other",
        "version": "1.0.0",
        "hashes": [registry.hash_of(launcher, "other")],
    }

    data(patch(daemon, lock={"packages": [*lock["packages"], intruder]}))
    assert daemon.check(server)["status"] == "connected"
    assert [path for entry in entries(daemon) for path in entry.rglob("other*")] == []

    if launcher == "npx":
        data(
            patch(daemon, lock={"packages": [intruder | {"alias": "helper"}, lock["packages"][1]]})
        )
        assert daemon.check(server)["status"] == "unavailable"
        assert "exit 1" not in daemon.events("package.failed")[0]["cause"]


def test_an_applied_lock_must_be_within_the_commands_range(daemon, registry, launcher):
    registry.publish(launcher, "notes", "1.0.0")
    registry.publish(launcher, "notes", "2.0.0")
    server = daemon.add(
        "notes", command=launcher, args=["notes@1" if launcher == "npx" else "notes<2"]
    )
    daemon.check(server)
    newer = {"name": "notes", "version": "2.0.0", "hashes": [registry.hash_of(launcher, "notes")]}
    data(patch(daemon, lock={"version": "2.0.0", "packages": [newer]}))
    assert daemon.check(server)["status"] == "unavailable"
    assert len(daemon.events("package.failed")) == 1


def test_a_lock_that_names_a_url_a_path_or_a_flag_is_refused(daemon):
    daemon.add("notes", command="npx", args=["notes"])
    good = {"name": "notes", "version": "1.0.0", "hashes": ["sha512-AAAA"]}
    request = read_command("npx", ["notes"]).digest
    lock = {"ecosystem": "npm", "name": "notes", "version": "1.0.0", "request": request}
    for wrong in (
        {"name": "../up"},
        {"name": "--registry"},
        {"name": "line\n"},
        {"version": "https://example.test/a.tgz"},
        {"version": "1.tgz"},
        {"version": "1.0 --index-url=x"},
        {"under": [".."]},
        {"alias": "/etc"},
        {"hashes": []},
        {"hashes": ["sha512-AAAA\n--flag"]},
        {"resolved": "https://example.test"},
        {"name": "notes"},
    ):
        packages = [good, good | {"name": "helper"} | wrong]
        refusal = error(patch(daemon, lock=lock | {"packages": packages}), 400, "invalid_request")
        assert refusal["details"]["field"].startswith("lock.packages[1]"), wrong
    disguised = good | {"name": "other", "alias": "notes"}
    error(patch(daemon, lock=lock | {"packages": [disguised]}), 400, "invalid_request")
    assert data(patch(daemon, lock=lock | {"packages": [good]}))["revision"] == 1


def test_an_old_enough_release_is_preferred_and_any_other_choice_is_reported(
    start_daemon, registry, launcher
):
    daemon = start_daemon(env=registry.env)
    for name in "dated", "undated":
        registry.publish(launcher, name, "1.0.0", days_old=4)
        registry.publish(launcher, name, "1.1.0", days_old=2)
    registry.publish(launcher, "young", "1.0.0", days_old=0)
    for name, version in ("dated", "1.0.0"), ("young", "1.0.0"), ("undated", "1.1.0"):
        registry.has_dates = name != "undated"
        daemon.add(name, command=launcher, args=[name])
        assert versions(daemon.harness(name)) == {name: version}
    remarks = ["newest" in event["message"] for event in daemon.events("package.installed")]
    assert remarks == [False, True, True]


def test_as_with_npx_only_latest_takes_a_release_that_needs_a_newer_node(daemon, registry):
    registry.publish("npx", "notes", "1.0.0")
    registry.publish("npx", "notes", "2.0.0", engines={"node": ">=999"})
    for name, spec, version in ("bare", "notes", "1.0.0"), ("tagged", "notes@latest", "2.0.0"):
        daemon.add(name, command="npx", args=[spec])
        assert versions(daemon.harness(name)) == {"notes": version}


def test_npms_nesting_aliases_and_optional_packages_survive_the_lock(daemon, registry):
    registry.publish("npx", "base", "1.0.0")
    registry.publish("npx", "base", "2.0.0")
    registry.publish("npx", "helper", "1.0.0", needs={"base": "1"}, bin={"notes": "server.js"})
    registry.publish("npx", "for-mac", "1.0.0", os=["darwin"])
    registry.publish("npx", "unbuildable", "1.0.0", scripts={"install": "exit 1"})
    registry.publish(
        *("npx", "@scope/notes", "1.0.0"),
        needs={"base": "2", "helper": "1", "old": "npm:base@1"},
        optionalDependencies={"for-mac": "1", "unbuildable": "1"},
        bin={"another": "other.js", "notes": "server.js"},
        scripts={"postinstall": 'echo built > built.txt && mkdir -p "$PUPPETEER_CACHE_DIR/chrome"'},
    )
    daemon.add("notes", command="npm", args=["exec", "--yes", "--", "@scope/notes"])

    expected = {"@scope/notes": "1.0.0", "base": "2.0.0", "helper": "1.0.0", "old": "1.0.0"}
    harness = daemon.harness("notes")
    assert versions(harness) == expected
    browsers = evaluate(harness, "require('fs').readdirSync(process.env.PUPPETEER_CACHE_DIR)")
    assert browsers == ["chrome"]
    modules = entries(daemon)[0] / "node_modules"
    assert (
        json.loads((modules / "helper/node_modules/base/package.json").read_text())["version"]
        == "1.0.0"
    )
    assert (modules / "@scope/notes/built.txt").read_text() == "built\n"
    assert {path.name for path in modules.glob("[a-z]*")} == {"base", "helper", "old"}


def test_further_packages_are_installed_and_their_programs_are_on_the_path(
    daemon, registry, launcher
):
    for name in "notes", "extra":
        registry.publish(launcher, name, "1.0.0")
    npx, uvx = "-p notes -p extra extra", "--from notes --with extra --python 3 extra"
    daemon.add("notes", command=launcher, args=(npx if launcher == "npx" else uvx).split())
    harness = daemon.harness("notes")
    assert versions(harness) == {"extra": "1.0.0"}
    path = evaluate(harness, "process.env.PATH" if launcher == "npx" else "os.environ['PATH']")
    assert shutil.which("notes", path=path).startswith(str(entries(daemon)[0]))


def test_a_source_distribution_is_built_and_finds_its_bytecode_in_the_store(daemon, registry):
    registry.publish("uvx", "notes", "1.0.0", as_source=True)
    daemon.add("notes", command="uvx", args=["notes"])
    harness = daemon.harness("notes")
    assert evaluate(harness, "sys.prefix") == f"{entries(daemon)[0]}/venv"
    assert evaluate(harness, "os.path.exists(__cached__)")


def test_a_package_that_needs_a_newer_python_makes_uv_look_for_one(daemon, registry):
    registry.publish("uvx", "notes", "1.0.0", requires_python=">=3.99")
    check = daemon.check(daemon.add("notes", command="uvx", args=["notes"]))
    assert "No interpreter found for Python >=3.99" in check["message"]


def patch(daemon, **changes):
    return daemon.api.patch("mcp-servers/notes/config", json=changes)


def files_of(entry):
    return [path for path in (entry, *entry.rglob("*")) if not path.is_symlink()]


def sources(entry):
    found = (path for path in files_of(entry) if path.suffix in (".js", ".py"))
    return {path.relative_to(entry): path.read_bytes() for path in found}
