"""Three commands take popular servers from Claude Code's file to a safe set-up that works."""

import contextlib
import json
import platform
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from paddock_protocol.package_commands import read_command
from paddock_protocol.presets import presets
from tests.outside.popular.mocks import AWS_KEY_ID, AWS_SECRET, KEYS, SITE
from tests.support.postgres import PASSWORD
from tests.support.users import needs_root

pytestmark = [needs_root, pytest.mark.timeout(1200)]

SCOPE = "@modelcontextprotocol/server-"
NOTION_HEADERS = {"Authorization": f"Bearer {KEYS['notion']}", "Notion-Version": "2025-09-03"}


class Popular(NamedTuple):
    """An entry as its README writes it, and the hosts that it must end up with.

    `work` has calls, each with a text that only a real answer holds. `{project}` and `{database}`
    are filled in.
    """

    command: str
    env: dict
    hosts: list
    work: list


NOTION_WORK = [("API-get-self", {}, "Avocado Bot")]
CONTEXT7_WORK = [("query-docs", {"libraryId": "/python-trio/trio", "query": "tasks"}, "nursery")]
GITLAB_WORK = [("search_repositories", {"search": "app"}, "items")]
BROWSER_WORK = [
    ("browser_navigate", {"url": f"https://{SITE}/"}, "Tides"),
    ("browser_snapshot", {}, "High water is at noon."),
]
# This is where `playwright install` puts a browser. Debian's Chromium stands in for it.
BROWSER = "~/.cache/ms-playwright/chromium-1259/chrome-linux" + (
    "-arm64" if platform.machine() == "aarch64" else "64"
)
SERVERS = {
    "github": Popular(
        f"npx -y {SCOPE}github",
        {"GITHUB_PERSONAL_ACCESS_TOKEN": KEYS["github"]},
        ["api.github.com"],
        [("create_issue", {"owner": "acme", "repo": "app", "title": "It leaks"}, "1347")],
    ),
    "gitlab": Popular(
        f"npx -y {SCOPE}gitlab",
        {"GITLAB_PERSONAL_ACCESS_TOKEN": KEYS["gitlab"]},
        ["gitlab.com"],
        GITLAB_WORK,
    ),
    "gitlab-self-hosted": Popular(
        f"npx -y {SCOPE}gitlab",
        {
            "GITLAB_PERSONAL_ACCESS_TOKEN": KEYS["gitlab"],
            "GITLAB_API_URL": "https://git.example.com/api/v4",
        },
        ["git.example.com"],
        GITLAB_WORK,
    ),
    "slack": Popular(
        f"npx -y {SCOPE}slack",
        {"SLACK_BOT_TOKEN": KEYS["slack"], "SLACK_TEAM_ID": "T01234567"},
        ["slack.com"],
        [("slack_post_message", {"channel_id": "C01234567", "text": "hi"}, "1503435956.000247")],
    ),
    "notion": Popular(
        "npx -y @notionhq/notion-mcp-server",
        {"NOTION_TOKEN": KEYS["notion"]},
        ["api.notion.com"],
        NOTION_WORK,
    ),
    "notion-headers": Popular(
        "npx -y @notionhq/notion-mcp-server",
        {"OPENAPI_MCP_HEADERS": json.dumps(NOTION_HEADERS)},
        ["api.notion.com"],
        NOTION_WORK,
    ),
    "context7": Popular(
        f"npx -y @upstash/context7-mcp --api-key {KEYS['context7']}",
        {},
        ["context7.com"],
        CONTEXT7_WORK,
    ),
    "context7-variable": Popular(
        "npx -y @upstash/context7-mcp",
        {"CONTEXT7_API_KEY": KEYS["context7"]},
        ["context7.com"],
        CONTEXT7_WORK,
    ),
    "deepl": Popular(
        "npx -y deepl-mcp-server",
        {"DEEPL_API_KEY": KEYS["deepl"]},
        ["api.deepl.com", "api-free.deepl.com"],
        [("translate-text", {"text": "Good morning", "targetLang": "de"}, "Guten Morgen")],
    ),
    "postgres": Popular(
        f"npx -y {SCOPE}postgres postgresql://app:{PASSWORD}@{{database}}/postgres",
        {},
        ["{database}"],
        [("query", {"sql": "select 6 * 7 * 1001 as answer"}, "42042")],
    ),
    "aws": Popular(
        "uvx awslabs.aws-api-mcp-server@latest",
        # The second keeps the SDK from asking for an instance's credentials.
        {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"},
        ["*.amazonaws.com", "api-mcp.global.api.aws"],
        [
            ("call_aws", {"cli_command": "aws sts get-caller-identity"}, "123456789012"),
            ("suggest_aws_commands", {"query": "list my buckets"}, "aws s3 ls"),
        ],
    ),
    "fetch": Popular(
        "uvx mcp-server-fetch",
        {},
        ["*"],
        [("fetch", {"url": f"https://{SITE}/"}, "High water is at noon.")],
    ),
    "git": Popular(
        "uvx mcp-server-git --repository {project}",
        {},
        [],
        [
            ("git_add", {"repo_path": "{project}", "files": ["README"]}, "staged"),
            ("git_commit", {"repo_path": "{project}", "message": "Add a README"}, "committed"),
            ("git_log", {"repo_path": "{project}", "max_count": 1}, "Ada Lovelace"),
        ],
    ),
    "filesystem": Popular(
        f"npx -y {SCOPE}filesystem {{project}}",
        {},
        [],
        [
            ("write_file", {"path": "{project}/notes", "content": "Buy oats."}, "notes"),
            ("read_text_file", {"path": "{project}/notes"}, "Buy oats."),
        ],
    ),
    "memory": Popular(
        f"npx -y {SCOPE}memory",
        {},
        [],
        [
            (
                "create_entities",
                {"entities": [{"name": "Ada", "entityType": "person", "observations": ["rides"]}]},
                "Ada",
            ),
            ("read_graph", {}, "rides"),
        ],
    ),
    "time": Popular(
        "uvx mcp-server-time", {}, [], [("get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00")]
    ),
    "playwright": Popular("npx @playwright/mcp@latest", {}, ["*"], BROWSER_WORK),
    "playwright-own-browser": Popular(
        "npx @playwright/mcp@latest --browser chromium", {}, ["*"], BROWSER_WORK
    ),
}


@pytest.fixture(scope="module")
def servers(machine, network):
    places = {"{project}": machine.project, "{database}": f"localhost:{network.database_port}"}
    text = json.dumps(SERVERS)
    for mark, value in places.items():
        text = text.replace(mark, str(value))
    return {name: Popular(*fields) for name, fields in json.loads(text).items()}


@pytest.fixture(scope="module")
def report(machine, servers):
    """Runs the three commands, and gives what `secure` reported, by server."""
    entries = {}
    for name, server in servers.items():
        command, *args = server.command.split()
        entries[name] = {"command": command, "args": args, "env": server.env}
    credentials = f"[default]\naws_access_key_id={AWS_KEY_ID}\naws_secret_access_key={AWS_SECRET}"
    machine.sandbox.as_agent(
        "git config --global user.name 'Ada Lovelace';"
        "git config --global user.email ada@example.com;"
        "git init -q app; git -C app commit -qm Begin --allow-empty; echo Hello > app/README;"
        f"mkdir ~/.aws; echo '{credentials}' > ~/.aws/credentials; echo [default] > ~/.aws/config;"
        f"mkdir -p {BROWSER}; ln -s /opt/google/chrome/chrome {BROWSER};"
        f"echo '{json.dumps({'mcpServers': entries})}' > ~/.claude.json"
    )
    # The answer is to the warning that `ps` shows a key among the arguments.
    machine.paddock("import", "claude", "--yes")
    secured = json.loads(machine.paddock("secure", "--yes", "--json"))
    machine.paddock("harness", "claude", "--replace")
    return {server["name"]: server for server in secured["servers"]}


def test_each_preset_is_tried_here():
    commands = (server.command.split() for server in SERVERS.values())
    assert {read_command(command, args).keys[0] for command, *args in commands} == presets().keys()


def test_nothing_is_undone_and_only_the_database_password_stays_with_its_server(report):
    steps = [(name, step) for name, server in report.items() for step in server["steps"]]
    left = [(name, step) for name, step in steps if step["state"] != "applied"]
    assert [(name, step["part"], step["state"]) for name, step in left] == [
        ("postgres", "broker", "open")
    ], left


@pytest.mark.parametrize("name", SERVERS)
def test_it_is_locked_confined_and_brokered_and_does_real_work(machine, servers, report, name):
    with contextlib.closing(machine.connect(name)) as harness:
        for tool, arguments, expected in servers[name].work:
            reply = harness.call(tool, arguments)
            result = reply.get("result", {"isError": True})
            assert not result.get("isError"), (reply, machine.paddock("logs", name))
            assert expected in json.dumps(result), (reply, machine.paddock("logs", name))
        (status,) = (each for each in machine.daemon.status()["servers"] if each["name"] == name)
        process = psutil.Process(status["pid"])
        held = b"".join(
            Path(f"/proc/{each.pid}/{part}").read_bytes()
            for each in (process, *process.children())
            for part in ("environ", "cmdline")
        )
    assert [key for key in KEYS.values() if key.encode() in held] == []
    assert status["package"]["installed"]
    assert "files" in status["confinement"]
    assert status["confinement"]["network"]["allow"] == servers[name].hosts
    assert machine.daemon.get(status, "config")["pins"]


def test_a_second_run_changes_nothing_and_doctor_names_what_is_left(machine, report):
    before = machine.paddock("export")
    machine.paddock("secure", "--yes")
    assert machine.paddock("export") == before
    findings = json.loads(machine.paddock("doctor", "--json", status=1))["findings"]
    assert {(each["code"], each["server"]) for each in findings if "server" in each} == {
        ("not_brokered", "postgres"),
        ("secret_in_ps", "postgres"),
    }
    assert "locked, confined, brokered" in machine.paddock("list")
