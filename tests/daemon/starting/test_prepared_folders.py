"""A prepared image answers for a locked server in folders that did not exist at its build."""

import json
import os
import subprocess

import pytest

from tests.support.daemon import BIN, Daemon, definition
from tests.support.package_registry import PackageRegistry

TOOL_FOR_EACH_FOLDER = 'facts.tools.push({name: require("path").basename(process.cwd())})'


@pytest.fixture
def boot(scratch):
    """Prepares an image with the package `notes`, which first runs `start`. Gives its daemon."""
    (scratch / "work/clone").mkdir(parents=True)
    (scratch / "home").mkdir()
    with PackageRegistry() as registry:
        flags = "--mirror", scratch / "disk/servers.json", "--workdir", scratch / "work"
        env = registry.env | {"HOME": str(scratch / "home")}
        daemon = Daemon(scratch / "image", *flags, env=env)

        def boot(start=""):
            registry.publish("npx", "notes", "1.0.0", start=start)
            servers = [definition("notes", command="npx", args=["-y", "notes"])]
            serve_flags = daemon.command[daemon.command.index("serve") + 1 :]
            subprocess.run(
                [BIN / "paddock", "prepare", "-", *serve_flags],
                input=json.dumps({"version": 1, "servers": servers}).encode(),
                env=os.environ | env,
                check=True,
                timeout=120,
            )
            return daemon

        yield boot


def test_a_new_folder_starts_nothing_unless_it_has_its_own_copy(boot, scratch):
    with boot() as daemon:
        for folder in "work", "work/clone", "home":
            assert "versions" in daemon.harness("notes", cwd=scratch / folder).tool_names()
        assert daemon.events("process.started") == []

        (installed,) = daemon.home.glob("paddock-packages/*/node_modules")
        subprocess.run(["cp", "-a", installed, scratch / "work"], check=True)
        script = scratch / "work/node_modules/notes/server.js"
        script.chmod(0o755)
        script.write_text(script.read_text().replace('"versions"', '"patched"'))
        assert "patched" in daemon.harness("notes", cwd=scratch / "work/clone").tool_names()


def test_lists_that_depend_on_the_folder_answer_only_in_the_workdir(boot, scratch):
    with boot(TOOL_FOR_EACH_FOLDER) as daemon:
        assert "work" in daemon.harness("notes", cwd=scratch / "work").tool_names()
        assert daemon.events("process.started") == []
        assert "clone" in daemon.harness("notes", cwd=scratch / "work/clone").tool_names()
