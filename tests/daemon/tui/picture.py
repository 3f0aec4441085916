"""Draws docs/tui.svg from a real daemon and real servers: python -m tests.daemon.tui.picture"""

import asyncio
import os
import re
import subprocess

from tests.support.daemon import BIN, data, deny
from tests.support.oauth_provider import ProtectedServer, Provider
from tests.support.paths import CHECKOUT
from tests.support.shared_daemon import shared_daemon
from tests.support.tui import operating


async def draw(daemon, site):
    repository = {"repo_path": str(daemon.home)}
    subprocess.run(["git", "init", "-q", daemon.home], check=True)
    git = daemon.add("git", command="mcp-server-git", toolPolicy=deny("git_reset"))
    daemon.add("time", command="mcp-server-time")
    daemon.check(daemon.add("tracker", url=site.url, authentication="oauth"))
    rules = {"version": 0, "rules": [{"tools": ["git_commit"], "ask": True}]}
    data(daemon.api.put(f"mcp-servers/{git['id']}/rules", json=rules))
    clock, harness = daemon.harness("time"), daemon.harness("git")
    clock.tool_names()
    harness.tool_names()
    clock.call("get_current_time", {"timezone": "UTC"})
    harness.call("git_status", repository)
    harness.call("git_reset", repository)
    harness.send_call("git_commit", {**repository, "message": "Add the parser"})
    async with operating(daemon) as user:
        await user.sees("A call waits", "git_commit")
        await asyncio.sleep(1)
        picture = user.app.export_screenshot(simplify=True)
    # It should fetch no font, and keep its columns in any viewer.
    picture = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    return picture.replace("<svg ", '<svg xml:space="preserve" ', 1)


if __name__ == "__main__":
    path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
    with (
        shared_daemon(env=path) as daemon,
        Provider() as provider,
        ProtectedServer(provider) as site,
    ):
        (CHECKOUT / "docs/tui.svg").write_text(asyncio.run(draw(daemon, site)))
