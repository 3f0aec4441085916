"""Popular servers as their READMEs start them, and the work that each must do."""

import json
import platform
from typing import NamedTuple

from tests.outside.popular.mocks import AWS_KEY_ID, AWS_SECRET, KEYS, SITE
from tests.support.postgres import PASSWORD

SCOPE = "@modelcontextprotocol/server-"
NOTION_HEADERS = {"Authorization": f"Bearer {KEYS['notion']}", "Notion-Version": "2025-09-03"}


class Popular(NamedTuple):
    """An entry as its README writes it, and the hosts that it must end up with.

    `work` has calls, each with a text that only a real answer holds. `{project}` and `{port}`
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
        {
            "OPENAPI_MCP_HEADERS": json.dumps(NOTION_HEADERS),
            "BASE_URL": "https://notion.example.com",
        },
        ["notion.example.com"],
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
        {"CONTEXT7_API_KEY": KEYS["context7"], "CONTEXT7_API_URL": "https://docs.example.com/api"},
        ["docs.example.com"],
        CONTEXT7_WORK,
    ),
    "deepl": Popular(
        "npx -y deepl-mcp-server",
        {"DEEPL_API_KEY": KEYS["deepl"]},
        ["api.deepl.com", "api-free.deepl.com"],
        [("translate-text", {"text": "Good morning", "targetLang": "de"}, "Guten Morgen")],
    ),
    "postgres": Popular(
        f"npx -y {SCOPE}postgres postgresql://app:{PASSWORD}@localhost:{{port}}/postgres",
        {},
        ["localhost:{port}"],
        [("query", {"sql": "select 6 * 7 * 1001 as answer"}, "42042")],
    ),
    "postgres-private-name": Popular(
        f"npx -y {SCOPE}postgres postgresql://app:{PASSWORD}@db:{{port}}/postgres",
        {},
        ["db:{port}", "127.0.0.1:{port}"],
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


def set_up(machine, network, names=SERVERS):
    """Give the agent a project, its logins, and these servers in Claude Code's file."""
    text = json.dumps({name: SERVERS[name] for name in names})
    text = text.replace("{project}", str(machine.project))
    text = text.replace("{port}", str(network.database_port))
    servers = {name: Popular(*fields) for name, fields in json.loads(text).items()}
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
    return servers


def do_work(harness, server):
    for tool, arguments, expected in server.work:
        reply = harness.call(tool, arguments)
        result = reply.get("result", {"isError": True})
        assert not result.get("isError") and expected in json.dumps(result), reply
