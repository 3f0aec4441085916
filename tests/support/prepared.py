"""The servers that the tests of both image recipes prepare, and how a sandbox must run them."""

import json

from tests.support.daemon import definition
from tests.support.harness import text_of
from tests.support.warm import EVERYTHING, FILESYSTEM

KEY = "pQ4z8NcV2hJ6yD1mX9wK"


def export(workspace):
    key_names = {"materialNames": {"env": ["API_KEY"]}}
    servers = [
        definition("ready-files", command="npx", args=["-y", FILESYSTEM, workspace]),
        definition("ready-time", command="uvx", args=["mcp-server-time"]),
        definition("ready-keyed", command="npx", args=["-y", EVERYTHING], **key_names),
    ]
    return json.dumps({"version": 1, "servers": servers})


def verify(converse, run, workspace):
    """`converse` gives the agent's answers to messages, and `run` the output of root's command."""

    def statuses():
        return {each["name"]: each for each in json.loads(run("paddock --json status"))["servers"]}

    def call(server, tool, **arguments):
        params = {"name": tool, "arguments": arguments}
        return text_of(*converse(server, {"id": 1, "method": "tools/call", "params": params}))

    for server, tool in ("ready-files", "write_file"), ("ready-time", "convert_time"):
        methods = "resources/list", "tools/list"
        _, listing = converse(server, *({"id": each, "method": each} for each in methods))
        assert tool in [each["name"] for each in listing["result"]["tools"]]
    states = [(each["state"], each["package"]["installed"]) for each in statuses().values()]
    assert states == [("idle", True), ("authentication-required", True), ("idle", True)]

    call("ready-files", "write_file", path=f"{workspace}/first", content="from the image")
    assert run(f"cat {workspace}/first; stat -c ' %U' {workspace}/first") == "from the image agent"
    run("paddock confine ready-time --no-network && paddock confine ready-keyed --no-network")
    assert "UTC" in call("ready-time", "get_current_time", timezone="UTC")
    run(f"API_KEY={KEY} paddock rotate ready-keyed --env API_KEY")
    assert json.loads(call("ready-keyed", "get-env"))["API_KEY"] == "[redacted:API_KEY]"
    assert statuses()["ready-time"]["confinement"]["network"] == {"allow": []}
    for status in statuses().values():
        assert "/paddock-packages/" in run(f"cat /proc/{status['pid']}/cmdline")
