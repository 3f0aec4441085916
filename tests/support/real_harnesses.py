"""The four harnesses, as npm publishes them, each in a conversation with the mock model.

Each runs in namespaces of its own, with loopback alone, no inherited variable and a scratch HOME.
"""

import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from tests.support import mock_model
from tests.support.node import node_bin, npm_install

PATIENCE = 400
MODEL_URL = f"http://127.0.0.1:{mock_model.PORT}"


class Harness(NamedTuple):
    """`args` and `env` name the model and approve tool calls. They say nothing of MCP servers."""

    package: str
    args: list[str]
    env: dict[str, str]


OPENCODE_MODEL = {
    "options": {"baseURL": f"{MODEL_URL}/v1", "apiKey": "mock"},
    "models": {"mock": {}},
}
GEMINI_SIGN_IN = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
HARNESSES = {
    "claude": Harness(
        "@anthropic-ai/claude-code@2.1.358",
        [
            *("--print", "Go.", "--permission-mode", "default", "--allowedTools"),
            "mcp__scripted,mcp__files,mcp__git,mcp__own,"
            "mcp__paddock-runtime,mcp__paddock-management,mcp__paddock-observability",
        ],
        {
            "ANTHROPIC_BASE_URL": MODEL_URL,
            "ANTHROPIC_API_KEY": "mock",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",
        },
    ),
    "codex": Harness(
        "@openai/codex@0.177.3",
        [
            *("exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"),
            *("--model", "mock", "-c", "model_provider=mock"),
            *("-c", f'model_providers.mock={{name="mock", base_url="{MODEL_URL}/v1"}}', "Go."),
        ],
        {},
    ),
    "gemini": Harness(
        "@google/gemini-cli@0.72.0",
        ["--yolo", "--model", "mock", "--prompt", "Go."],
        {
            "GOOGLE_GEMINI_BASE_URL": MODEL_URL,
            "GEMINI_API_KEY": "mock",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        },
    ),
    "opencode": Harness(
        "opencode-ai@1.19.5",
        ["run", "--model", "anthropic/mock", "Go."],
        {
            "OPENCODE_CONFIG_CONTENT": json.dumps({"provider": {"anthropic": OPENCODE_MODEL}}),
            "OPENCODE_DISABLE_MODELS_FETCH": "true",
        },
    ),
}


def converse(name, home, plan, env=None, folder="project"):
    """Have the model make the calls of `plan`. Gives the tools and the results that it saw."""
    harness = HARNESSES[name]
    program = npm_install(harness.package) / ".bin" / name
    transcript, project = home / f"{folder.replace('/', '-')}.json", home / folder
    transcript.unlink(missing_ok=True)
    (project / ".gemini").mkdir(parents=True, exist_ok=True)
    (project / ".gemini/settings.json").write_text(json.dumps(GEMINI_SIGN_IN))
    ran = subprocess.run(
        [
            *(shutil.which("unshare"), "--net", "--pid", "--mount-proc", "--kill-child"),
            *(["--map-root-user"] if os.geteuid() else []),
            *(sys.executable, "-I", mock_model.__file__, json.dumps(plan), transcript),
            *(program, *harness.args),
        ],
        env={
            "HOME": str(home),
            "PATH": f"{node_bin()}:/usr/bin:/bin",
            **harness.env,
            **(env or {}),
        },
        cwd=project,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert transcript.exists(), ran.stdout + ran.stderr
    seen = json.loads(transcript.read_text())
    assert len(seen["results"]) == len(plan), (seen, ran.stdout, ran.stderr)
    return seen["tools"], [json.dumps(result) for result in seen["results"]]
