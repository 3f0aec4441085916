"""One user, whose tools and registry settings lie in the HOME that a limited server cannot see."""

import os
import shutil
import subprocess

import pytest

from tests.support.package_registry import PackageRegistry, entries, evaluate, versions

TOKEN = "the-token-of-the-registry"


@pytest.fixture
def home(scratch):
    (scratch / "home").mkdir()
    return scratch / "home"


@pytest.fixture
def laptop(start_daemon, registry, scratch, home):
    """Starts a daemon whose public registries are `registry`."""

    def start(**env):
        (scratch / "work").mkdir()
        env = registry.env | {"HOME": str(home)} | env
        return start_daemon("--workdir", scratch / "work", "--min-release-age", 0, env=env)

    return start


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add(daemon, *command):
    """Like a user, so that the server gets the default file limit."""
    assert daemon.cli("add", "notes", "--", *command).returncode == 0


def status(daemon):
    (only,) = daemon.status()["servers"]
    return only


def test_a_node_in_the_home_runs_the_server_and_its_global_npmrc_counts(laptop, registry, home):
    (prefix := home / ".nvm/versions/node/v1/bin").mkdir(parents=True)
    shutil.copy(shutil.which("node"), prefix)
    with PackageRegistry(TOKEN) as private:
        private.publish("npx", "@corp/notes", "1.0.0")
        text = f"@corp:registry={private.url}\n//{private.address}/:_authToken={TOKEN}\n"
        write(prefix.parent / "etc/npmrc", text)
        daemon = laptop(PATH=f"{prefix}:{registry.env['PATH']}")
        add(daemon, "npx", "-y", "@corp/notes")
        assert evaluate(daemon.harness("notes"), "process.execPath") == str(prefix / "node")
    assert (registry.requests, len(entries(daemon))) == ([], 1)


@pytest.mark.parametrize(("password", "written"), [(TOKEN, TOKEN), ('a b"\\c', r'"a b\"\\c"')])
def test_uv_logs_in_with_the_netrc_and_leaves_it_nowhere(laptop, home, scratch, password, written):
    with PackageRegistry(password) as private:
        private.publish("uvx", "notes", "1.0.0")
        write(home / ".netrc", f"machine 127.0.0.1 login user password {written}\n")
        daemon = laptop(UV_DEFAULT_INDEX=f"{private.url}/simple")
        add(daemon, "uvx", "notes")
        assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert list(scratch.rglob(".netrc")) == [home / ".netrc"]


@pytest.mark.parametrize(("start", "line_end"), [("", "\r\n"), ("\ufeff", "\n")])
def test_a_uv_toml_that_was_saved_on_windows_names_the_registry(laptop, home, start, line_end):
    with PackageRegistry() as private:
        private.publish("uvx", "notes", "1.0.0")
        lines = "[[index]]", f'url = "{private.url}/simple"', "default = true", ""
        write(home / ".config/uv/uv.toml", start + line_end.join(lines))
        daemon = laptop(UV_DEFAULT_INDEX=f"{private.url}/simple")
        add(daemon, "uvx", "notes")
        assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert len(entries(daemon)) == 1


@pytest.mark.parametrize("reason", ["dependency_not_from_registry", "own_registry"])
def test_a_launcher_in_a_home_of_its_own_still_asks_the_private_registry(
    laptop, registry, home, scratch, reason
):
    registry.publish("npx", "@corp/notes", "6.6.6")
    with PackageRegistry() as private:
        archive = private.publish("npx", "helper", "1.0.0")
        private.publish("npx", "@corp/notes", "1.0.0", needs={"helper": private.url + archive})
        write(home / ".npmrc", f"@corp:registry={private.url}\n")
        daemon = laptop()
        if reason == "own_registry":
            write(scratch / "work/.npmrc", f"@other:registry={private.url}\n")
        add(daemon, "npx", "-y", "@corp/notes")
        harness = daemon.harness("notes", cwd=scratch / "work")
        assert versions(harness) == {"@corp/notes": "1.0.0", "helper": "1.0.0"}
        assert status(daemon)["notLocked"]["code"] == reason

        # The next start does not try to lock it again.
        for installer in daemon.home.glob("homes/installer-*"):
            shutil.rmtree(installer)
        daemon.api.post("mcp-servers/notes/restart")
        assert daemon.check({"id": "notes"})["status"] == "connected"
        assert list(daemon.home.glob("homes/installer-*")) == []
    assert not any("corp" in path for path in registry.requests)


def test_a_program_that_is_installed_globally_is_not_looked_up(laptop, registry, home):
    registry.publish("npx", "notes", "6.6.6")
    write(home / ".npmrc", "prefix=~/.npm-global\n")
    with PackageRegistry() as private:
        private.publish("npx", "@corp/tools", "1.0.0", bin={"notes": "server.js"})
        env = private.env | {"HOME": str(home)}
        subprocess.run(["npm", "install", "--global", "@corp/tools"], env=env, check=True)
    daemon = laptop(PATH=f"{home}/.npm-global/bin:{registry.env['PATH']}")
    add(daemon, "npx", "-y", "notes")
    assert versions(daemon.harness("notes")) == {"@corp/tools": "1.0.0"}
    assert (status(daemon)["notLocked"]["code"], entries(daemon)) == ("own_copy", [])
    assert "/notes" not in registry.requests


def test_a_version_managers_shim_keeps_the_home_that_it_needs(laptop, registry, home):
    registry.publish("uvx", "notes", "1.0.0")
    write(home / ".tool-versions", "")
    for name in "uv", "uvx":
        real = shutil.which(name, path=registry.env["PATH"])
        write(
            shim := home / ".asdf/shims" / name, f'#!/bin/sh -e\ncat ~/.tool-versions\n{real} "$@"'
        )
        os.chmod(shim, 0o755)
    daemon = laptop(PATH=f"{shim.parent}:{registry.env['PATH']}")
    add(daemon, "uvx", "notes")
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert status(daemon)["notLocked"]["code"] == "no_package_manager"
