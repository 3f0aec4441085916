"""When a server runs through its launcher, and that a private name never leaves its registry."""

import json
import shutil

import pytest

from tests.support.daemon import data, error
from tests.support.package_registry import UV_BIN, PackageRegistry, entries, versions


@pytest.fixture
def private(registry):
    """Another registry. The daemon's has an impostor under the same name."""
    with PackageRegistry() as private:
        for launcher in "npx", "uvx":
            private.publish(launcher, "notes", "1.0.0")
            registry.publish(launcher, "notes", "6.6.6")
        private.publish("npx", "@corp/notes", "1.0.0")
        yield private


def reason(daemon, server):
    return daemon.status(server)["notLocked"]["code"]


def test_a_server_whose_variables_name_a_registry_uses_that(daemon, registry, private, launcher):
    server = daemon.add("notes", command=launcher, args=["notes"])
    name = "npm_config_registry" if launcher == "npx" else "UV_DEFAULT_INDEX"
    daemon.put_settings(server, env={name: private.env[name]})
    assert reason(daemon, server) == "own_registry"
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert (registry.requests, entries(daemon)) == ([], [])


@pytest.mark.own_daemon
def test_a_projects_npmrc_is_read_as_people_save_it(daemon, registry, private, scratch):
    text = f'\ufeff; ours\r\n@corp:registry = "{private.url}/"\r\n'
    (scratch / "work/.npmrc").write_text(text, newline="")
    server = daemon.add("notes", command="npx", args=["@corp/notes"])
    assert versions(daemon.harness("notes", cwd=scratch / "work")) == {"@corp/notes": "1.0.0"}
    assert reason(daemon, server) == "own_registry"
    assert not any("corp" in path for path in registry.requests)


@pytest.mark.own_daemon
def test_a_project_that_gets_its_own_copy_runs_that_though_there_is_a_lock(
    daemon, registry, scratch
):
    registry.publish("npx", "notes", "1.0.0")
    (scratch / "work/.npmrc").write_text(f"registry={registry.url}/\nsave-exact=true\n")
    (scratch / "work/package.json").write_text(json.dumps({"name": "app"}))
    server = daemon.add("notes", command="npx", args=["notes"])
    daemon.check(server)
    assert "notLocked" not in daemon.status(server)

    modules = scratch / "work/node_modules"
    shutil.copytree(entries(daemon)[0] / "node_modules", modules, symlinks=True)
    program = modules / "notes/server.js"
    program.chmod(0o755)
    program.write_text(program.read_text().replace("1.0.0", "1.0.0-patched"))
    data(daemon.api.post("mcp-servers/notes/restart"))
    assert versions(daemon.harness("notes", cwd=scratch / "work")) == {"notes": "1.0.0-patched"}
    assert reason(daemon, server) == "own_copy"


def test_the_setting_and_a_form_that_cannot_be_locked_are_in_the_status(daemon, registry):
    registry.publish("uvx", "notes", "1.0.0")
    server = daemon.add("notes", command="uvx", args=["notes"])
    daemon.put_settings(server, install="launcher")
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert (reason(daemon, server), entries(daemon)) == ("launcher", [])
    assert (
        reason(daemon, daemon.add("git", command="npx", args=["github:a/b"])) == "not_from_registry"
    )


@pytest.mark.own_daemon
def test_a_daemon_that_is_offline_leaves_the_launcher_its_cache(daemon, registry):
    registry.publish("npx", "notes", "1.0.0")
    server = daemon.add("notes", command="npx", args=["-y", "notes"])
    daemon.put_settings(server, install="launcher")
    daemon.check(server)
    daemon.put_settings(server, install="locked")
    daemon.stop()
    daemon.env["npm_config_offline"] = "true"
    registry.is_down = True
    daemon.start()
    assert daemon.check(server)["status"] == "connected"
    assert reason(daemon, server) == "offline"
    # A file limit would give it a HOME of its own, without that cache.
    assert daemon.cli("add", "second", "--", "npx", "-y", "notes").returncode == 0
    assert versions(daemon.harness("second")) == {"notes": "1.0.0"}


def test_a_check_heeds_the_registry_of_the_project_that_a_server_is_for(
    daemon, registry, private, scratch
):
    (scratch / "app").mkdir()
    (scratch / "app/.npmrc").write_text(f"@corp:registry={private.url}\n")
    server = daemon.add("notes", command="npx", args=["-y", "@corp/notes"])
    daemon.put_settings(server, project=str(scratch / "app"))
    assert daemon.check(server)["status"] == "connected"
    assert not any("corp" in path for path in registry.requests)


def test_an_upgrade_sees_the_copy_in_the_project_that_a_server_is_for(daemon, registry, scratch):
    registry.publish("npx", "notes", "6.6.6")
    (scratch / "app/node_modules/notes").mkdir(parents=True)
    server = daemon.add("notes", command="npx", args=["notes"])
    daemon.put_settings(server, project=str(scratch / "app"))
    error(daemon.api.post("mcp-servers/notes/package/upgrade", json={}), 404, "package_not_found")
    assert registry.requests == []


@pytest.mark.own_daemon
def test_a_shim_that_needs_its_users_home_runs_as_written_but_never_past_a_lock(
    daemon, registry, scratch
):
    registry.publish("uvx", "notes", "1.0.0")
    (shims := scratch / "bin").mkdir()
    (scratch / "home/.tool-versions").touch()
    for name in "uv", "uvx":
        (shims / name).write_text(
            f'#!/bin/sh -e\ncat ~/.tool-versions\nexec {UV_BIN / name} "$@"\n'
        )
        (shims / name).chmod(0o755)
    server = daemon.add("notes", command=str(shims / "uvx"), args=["notes"])
    assert daemon.check(server)["status"] == "connected"
    assert reason(daemon, server) == "no_package_manager"

    daemon.check(server := daemon.put(server, command="uvx"))
    assert daemon.check(daemon.put(server, command=str(shims / "uvx")))["status"] == "unavailable"
