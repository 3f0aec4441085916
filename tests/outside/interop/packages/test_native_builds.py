"""An install script that compiles a native module, as better-sqlite3's does."""

import os
import shutil

from tests.support.package_registry import evaluate

SOURCE = """
#include <node_api.h>
NAPI_MODULE_INIT() { napi_create_int32(env, 42, &exports); return exports; }
"""
BINDING = '{"targets": [{"target_name": "answer", "sources": ["answer.c"]}]}'


def test_it_is_built_once_and_again_only_for_another_node(start_daemon, registry, scratch):
    registry.publish("npx", "native", "1.0.0", files={"answer.c": SOURCE, "binding.gyp": BINDING})
    node = os.path.realpath(shutil.which("node", path=registry.env["PATH"]))
    (scratch / "bin").mkdir()
    headers = {"npm_config_nodedir": os.path.dirname(os.path.dirname(node))}
    path = {"PATH": f"{scratch}/bin:{registry.env['PATH']}"}
    daemon = start_daemon(env=registry.env | headers | path)
    server = daemon.add("native", command="npx", args=["native"])
    load = "require('./build/Release/answer.node')"
    assert evaluate(daemon.harness("native"), load) == 42
    lock = daemon.get(server, "config")["lock"]

    shutil.copy(node, scratch / "bin/node")
    assert daemon.get(server, "package")["installed"] is False
    daemon.api.post("mcp-servers/native/restart")
    assert evaluate(daemon.harness("native"), load) == 42
    assert len(daemon.events("package.installed")) == 2
    assert daemon.get(server, "config")["lock"] == lock
