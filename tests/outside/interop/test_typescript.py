"""openapi-typescript, with its defaults, gives types with which a control plane compiles."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import SERVERS
from tests.support.lossy import dial_stdio
from tests.support.node import node_bin, npm_install

PACKAGES = (
    "openapi-typescript@7.13.0",
    "openapi-fetch@0.17.0",
    "typescript@5.9.3",
    "@types/node@22.20.8",
)


@pytest.mark.own_daemon
def test_a_typed_control_plane_compiles_and_runs(daemon, scratch):
    def node(*args):
        done = subprocess.run(
            [node_bin() / "node", *args], cwd=scratch, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (scratch / "node_modules").symlink_to(npm_install(*PACKAGES))
    (scratch / "openapi.json").write_text(daemon.api.get("http://paddock/openapi.json").text)
    shutil.copy(Path(__file__).with_name("control_plane.mts"), scratch)

    node("node_modules/.bin/openapi-typescript", "openapi.json", "-o", "paddock.ts")
    assert "Record<string, never>;" not in _schemas_in((scratch / "paddock.ts").read_text())
    options = "--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022"
    node("node_modules/.bin/tsc", *options, "control_plane.mts")

    server = json.dumps([sys.executable, str(SERVERS / "scripted.py")])
    tunnel = dial_stdio(daemon.runtime_dir)
    assert node("control_plane.mjs", daemon.token("control"), server, *tunnel) == "done\n"
    assert daemon.status()["lock"]["state"] == "free"


def _schemas_in(types):
    return types[types.index("export interface components") : types.index("export type $defs")]
