"""`import` and then `harness --replace`: nothing bypasses Paddock, and no token is left."""

import json
import re

import pytest
import tomlkit

from paddock_agent.harnesses.common.launchers import runs_paddock
from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_agent.harnesses.formats.documents import read_document
from paddock_agent.harnesses.registering.survey import direct_entries
from paddock_agent.harnesses.table import HARNESSES
from tests.support.daemon import data, deny
from tests.support.harness_files import URL, write

TOKEN = "hunter22x"
GITHUB = {"command": "gh-mcp", "args": ["stdio"], "env": {"GH_TOKEN": TOKEN}}
BEARER = {"Authorization": f"Bearer {TOKEN}"}
LOCAL = {"type": "local", "command": ["gh-mcp"], "environment": {"GH_TOKEN": TOKEN}}


def load(path):
    return read_document(path).data


def holding_the_token(folder):
    return [path for path in folder.rglob("*") if path.is_file() and TOKEN in path.read_text()]


@pytest.fixture
def move(paddock):
    def run(name, *flags, status=0):
        paddock("import", name, "--yes")
        ran = paddock("harness", name, "--replace", "--json", *flags, status=status)
        return json.loads(ran.stdout)

    return run


def test_claude_keeps_its_rules_and_no_token(move, paddock, home, tmp_path):
    projects = {
        str(tmp_path): {"mcpServers": {"db": {"url": f"{URL}?api_key={TOKEN}", "headers": BEARER}}},
        "/srv/other": {"mcpServers": {"GitHub": GITHUB}, "disabledMcpServers": ["GitHub"]},
    }
    content = {"mcpServers": {"GitHub": GITHUB}, "projects": projects}
    file = write(home / ".claude.json", content)
    write(home / ".claude/backups/.claude.json.backup.1", content)
    grants = {"db|1": {"serverName": "db", "accessToken": TOKEN}, "x|2": {"serverName": "x"}}
    store = write(home / ".claude/.credentials.json", {"own": 1, "mcpOAuth": grants})
    rules = {"allow": ["mcp__GitHub"], "ask": ["mcp__GitHub__merge", "mcp__GitHub2__a"]}
    hooks = {"PreToolUse": [{"matcher": "Bash"}, {"matcher": "mcp__GitHub__.*"}]}
    settings = write(home / ".claude/settings.json", {"permissions": rules, "hooks": hooks})

    assert move("claude")["entries"] == {"github": "replaced", "db": "replaced"}
    assert holding_the_token(home) == []
    assert set(load(file)["mcpServers"]) == {"github", "db"}
    assert "github" in load(file)["projects"]["/srv/other"]["disabledMcpServers"]
    assert load(store) == {"own": 1, "mcpOAuth": {"x|2": {"serverName": "x"}}}
    assert load(settings)["permissions"] == {
        "allow": ["mcp__github", "mcp__GitHub"],
        "ask": ["mcp__github__merge", "mcp__GitHub__merge", "mcp__GitHub2__a"],
    }
    assert load(settings)["hooks"]["PreToolUse"][1] == {
        "matcher": "mcp__GitHub__.*|mcp__github__.*"
    }
    assert move("claude")["changed"] is False


def test_codex_keeps_the_approvals_of_an_entry_and_cleans_its_profiles(move, home):
    entry = f'[mcp_servers.GitHub]\ncommand = "gh-mcp"\nenv = {{\n  GH_TOKEN = "{TOKEN}",\n}}\n'
    rules = '[mcp_servers.GitHub.tools.merge]\napproval_mode = "prompt"\n'
    hook = '[[hooks.PreToolUse]]\nmatcher = "^mcp__GitHub__"  # mine\n'
    file = write(home / ".codex/config.toml", hook + entry + rules)
    write(home / ".codex/work.config.toml", entry)
    move("codex")
    assert holding_the_token(home) == []
    assert list(load(file)["mcp_servers"]) == ["github"]
    assert load(file)["mcp_servers"]["github"]["tools"] == {"merge": {"approval_mode": "prompt"}}
    assert '"^mcp__GitHub__|^mcp__github__"  # mine' in file.read_text()


def test_gemini_keeps_its_lists_and_policies(move, home):
    content = {
        "mcpServers": {"acme.db": GITHUB | {"trust": True, "timeout": 5}},
        "mcp": {"allowed": ["acme.db"]},
        "tools": {"exclude": ["mcp_acme.db_drop"]},
    }
    file = write(home / ".gemini/settings.json", content)
    rule = '[[rule]]\nmcpName = "acme.db"\ntoolName = "*"\ndecision = "ask_user"\npriority = 1\n'
    policy = write(home / ".gemini/policies/mine.toml", rule)
    grants = [{"serverName": "acme.db", "token": TOKEN}, {"serverName": "x"}]
    store = write(home / ".gemini/mcp-oauth-tokens.json", grants)
    move("gemini")
    assert holding_the_token(home) == []
    assert json.loads(store.read_text()) == [{"serverName": "x"}]
    now = load(file)
    assert now["mcpServers"]["acme-db"]["trust"] is True
    assert now["mcpServers"]["acme-db"]["timeout"] > 86_400_000
    assert "acme-db" in now["mcp"]["allowed"]
    assert "mcp_acme-db_drop" in now["tools"]["exclude"]
    assert [each["mcpName"] for each in load(policy)["rule"]] == ["acme.db", "acme-db"]


@pytest.mark.parametrize("name", ["GitHub", "github"])
def test_opencode_is_moved_in_both_of_its_files(move, home, name):
    folder = home / ".config/opencode"
    remote = {"type": "remote", "url": URL, "headers": BEARER}
    write(folder / "opencode.json", {"mcp": {"time": remote}})
    rules = {"Git*": "ask", "GitHub_read": "allow"}
    jsonc = {
        "mcp": {name: LOCAL},
        "permission": rules,
        "agent": {"a": {"tools": {"GitHub*": False}}},
    }
    write(folder / "opencode.jsonc", "// mine\n" + json.dumps(jsonc))
    write(home / ".local/share/opencode/mcp-auth.json", {"time": {"tokens": TOKEN}})
    move("opencode")
    assert holding_the_token(home) == []
    assert all(map(runs_paddock, load(folder / "opencode.json")["mcp"].values()))
    now = load(folder / "opencode.jsonc")
    assert now["mcp"] == {}
    if name == "GitHub":
        assert list(now["permission"]) == ["github_*", "Git*", "github_read", "GitHub_read"]
        assert now["agent"]["a"]["tools"]["github_*"] is False


def test_without_replace_the_old_entry_stays_and_is_named(paddock, home):
    file = write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}})
    paddock("import", file)
    assert "`GitHub`" in paddock("harness", "claude", status=1).stderr
    assert load(file)["mcpServers"]["GitHub"] == GITHUB
    assert "Imported 0" in paddock("import", file).output
    before = file.read_text()
    assert TOKEN not in paddock("harness", "claude", "--replace", "--print").output
    assert file.read_text() == before
    paddock("harness", "claude", "--replace")
    assert holding_the_token(home) == []


def test_the_entry_of_a_disabled_server_is_retired_too(paddock, home):
    file = write(home / ".claude.json", {"mcpServers": {"github": GITHUB}})
    paddock("import", file)
    paddock("disable", "github")
    paddock("harness", "claude", "--replace")
    assert load(file) == {"mcpServers": {}}


def test_an_entry_is_known_by_its_command_under_any_name(daemon, paddock, home):
    daemon.add("clock", command="mcp-time")
    file = write(home / ".claude.json", {"mcpServers": {"time": {"command": "mcp-time"}}})
    paddock("harness", "claude", "--replace")
    assert list(load(file)["mcpServers"]) == ["clock"]


def test_an_entry_is_retired_though_its_variables_are_not_set_here(paddock, home):
    entry = {"command": "node", "args": ["build/a.js", "postgresql://app:${PW}@db/x"]}
    file = write(home / ".claude.json", {"mcpServers": {"My DB": entry}})
    paddock("import", file, "--yes", env={"PW": TOKEN})
    paddock("harness", "claude", "--replace")
    assert list(load(file)["mcpServers"]) == ["my-db"]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("github", GITHUB | {"env": {"GH_TOKEN": "another"}}),
        ("github", {"command": "another"}),
        ("work", GITHUB),
    ],
)
def test_what_may_be_another_server_is_named_and_never_destroyed(move, home, name, entry):
    projects = {"/srv/other": {"mcpServers": {name: entry}}}
    file = write(home / ".claude.json", {"mcpServers": {"github": GITHUB}, "projects": projects})
    for _ in range(2):
        (problem,) = move("claude", status=1)["problems"]
        assert f"`{name}` in {file} for /srv/other" in problem
        assert load(file)["projects"] == projects


def test_a_projects_entry_is_retired_from_another_folder(paddock, home):
    projects = {"/srv/app": {"mcpServers": {"github": GITHUB}}}
    file = write(home / ".claude.json", {"projects": projects})
    paddock("import", file, "--project", "/srv/app")
    paddock("harness", "claude", "--replace")
    assert holding_the_token(home) == []


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("claude", ".mcp.json", {"mcpServers": {"github": GITHUB}}),
        ("codex", ".codex/config.toml", 'mcp_servers.GitHub.command = "gh-mcp"'),
        ("gemini", ".gemini/settings.json", {"mcpServers": {"GitHub": GITHUB}}),
        ("opencode", "opencode.jsonc", {"mcp": {"github": LOCAL}}),
    ],
)
def test_a_shared_file_is_named_and_edited_only_on_request(
    paddock, home, tmp_path, name, file, content
):
    shared = write(tmp_path / file, content)
    before, place = shared.read_text(), HarnessPlace(home, tmp_path, {})
    paddock("import", shared)
    assert str(shared) in paddock("harness", name, "--replace", status=1).stderr
    assert shared.read_text() == before
    harness = HARNESSES[name]
    assert [e.file.path for e in direct_entries(harness, harness.read_setup(place))] == [shared]

    paddock("harness", name, "--replace", "--file", shared)
    paddock("harness", name)
    assert direct_entries(harness, harness.read_setup(place)) == []


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".claude/settings.json", {"permissions": {"ask": ["mcp__GitHub__merge"]}}),
        ("home/.claude/skills/a/SKILL.md", "---\nname: a\ndisallowed-tools: mcp__GitHub\n---"),
        ("home/.claude/remote-settings.json", {"permissions": {"deny": ["mcp__GitHub__merge"]}}),
        ("home/.claude/agents/a.md", "---\ndisallowedTools: mcp__GitHub__merge\n---"),
    ],
)
def test_rules_that_cannot_be_carried_over_are_named(move, home, tmp_path, file, content):
    write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}})
    rules = write(tmp_path / file, content)
    (problem,) = move("claude", status=1)["problems"]
    assert problem.startswith(f"{rules} has rules for `GitHub`")


def test_a_list_that_would_shut_the_new_entry_out_is_named(move, home):
    write(home / ".claude.json", {"mcpServers": {"github": GITHUB}})
    allowed = [{"serverCommand": ["gh-mcp", "stdio"]}]
    write(home / ".claude/settings.json", {"allowedMcpServers": allowed})
    assert "keep it from starting `github`" in move("claude", status=1)["problems"][0]


def test_rules_in_other_projects_follow_the_new_name(move, home, tmp_path):
    other, rules = tmp_path / "other", {"permissions": {"deny": ["mcp__GitHub__merge"]}}
    write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}, "projects": {str(other): {}}})
    own, shared = (write(other / f".claude/settings{end}.json", rules) for end in (".local", ""))
    (problem,) = move("claude", status=1)["problems"]
    assert problem.startswith(f"{shared} has rules for `GitHub`")
    assert "mcp__github__merge" in load(own)["permissions"]["deny"]


def test_a_token_that_the_settings_still_hold_is_named(move, home):
    entry = GITHUB | {"env": {"GH_TOKEN": "${MINE}"}}
    write(home / ".claude.json", {"mcpServers": {"github": entry}})
    settings = write(home / ".claude/settings.json", {"env": {"MINE": TOKEN}})
    assert move("claude", status=1)["problems"] == [
        f"{settings} still holds the GH_TOKEN of `github`; remove it there"
    ]


def test_a_server_that_paddock_lacks_stays_and_is_listed(daemon, paddock, home):
    daemon.add("time", command="mcp-time")
    file = write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}})
    assert "outside    `GitHub`" in paddock("harness", "claude", "--replace").stdout
    assert load(file)["mcpServers"]["GitHub"] == GITHUB


@pytest.mark.parametrize(("key", "status"), [("policyPaths", 0), ("adminPolicyPaths", 1)])
def test_gemini_still_denies_what_a_named_policy_file_denies(daemon, move, home, key, status):
    write(home / ".gemini/settings.json", {"mcpServers": {"GitHub": GITHUB}, key: ["~/mine"]})
    rule = '[[rule]]\nmcpName = "GitHub"\ntoolName = "merge"\ndecision = "deny"\npriority = 1\n'
    policy = write(home / "mine/a.toml", rule)
    problems = move("gemini", status=status)["problems"]
    assert data(daemon.api.get("mcp-servers"))[0]["toolPolicy"] == deny("merge")
    if status:
        assert policy.read_text() == rule
        assert problems[0].startswith(f"{policy} has rules for `GitHub`")
    else:
        assert [each["mcpName"] for each in load(policy)["rule"]] == ["GitHub", "github"]


def test_codex_keeps_the_rules_of_an_entry_in_the_file_that_had_them(move, paddock, home):
    entry = '[mcp_servers.GitHub]\ncommand = "gh-mcp"\nomit_tools_from = ["direct"]\n'
    file = write(home / ".codex/config.toml", entry)
    rules = {"disabled_tools": ["merge"], "default_tools_approval_mode": "approve"}
    profile = write(
        home / ".codex/work.config.toml", tomlkit.dumps({"mcp_servers": {"GitHub": rules}})
    )
    assert "not carried over" not in paddock("import", "codex", "--dry-run").stdout
    move("codex")
    moved = load(file)["mcp_servers"]["github"]
    assert moved["omit_tools_from"] == ["direct"]
    assert not moved.keys() & rules.keys()
    assert load(profile) == {"mcp_servers": {"github": rules}}
    assert move("codex")["changed"] is False

    paddock("disable", "github")
    assert str(profile) in paddock("harness", "codex").stderr


def test_a_server_that_only_one_project_enables_stays_that_way(daemon, move, home, tmp_path):
    entries = {"github": LOCAL | {"enabled": False}}
    file = write(home / ".config/opencode/opencode.json", {"mcp": entries})
    write(tmp_path / "opencode.json", {"mcp": {"github": {"enabled": True}}})
    move("opencode")
    assert data(daemon.api.get("mcp-servers/github"))["enabled"]
    assert runs_paddock(load(file)["mcp"]["github"])
    assert load(file)["mcp"]["github"]["enabled"] is False


@pytest.mark.parametrize(
    ("matcher", "others"),
    [("mcp__(GitHub|db)__merge", ["mcp__github__read"]), ("^mcp__Git.*", ["mcp__db__merge"])],
)
def test_a_hook_matches_the_same_tools_under_the_new_name(move, home, matcher, others):
    write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}})
    group = {"matcher": matcher, "hooks": [{"if": "mcp__GitHub__merge", "command": "exit 2"}]}
    settings = write(home / ".claude/settings.json", {"hooks": {"PreToolUse": [group]}})
    move("claude")
    (group,) = load(settings)["hooks"]["PreToolUse"]
    assert re.search(group["matcher"], "mcp__github__merge")
    assert not any(re.search(group["matcher"], name) for name in others)
    assert {"if": "mcp__github__merge", "command": "exit 2"} in group["hooks"]


def test_gemini_names_another_project_that_denies_a_tool(move, home, tmp_path):
    write(home / ".gemini/settings.json", {"mcpServers": {"GitHub": GITHUB}})
    write(home / ".gemini/projects.json", {"projects": {str(tmp_path / "app"): "app"}})
    rules = write(tmp_path / "app/.gemini/settings.json", {"tools": {"exclude": ["mcp_GitHub_rm"]}})
    assert move("gemini", status=1)["problems"][0].startswith(f"{rules} has rules for `GitHub`")


def test_codex_names_another_project_that_has_a_hook(move, home, tmp_path):
    content = {"mcp_servers": {"GitHub": GITHUB}, "projects": {str(tmp_path / "app"): {}}}
    write(home / ".codex/config.toml", tomlkit.dumps(content))
    hooks = {"hooks": {"PreToolUse": [{"matcher": "mcp__GitHub__rm"}]}}
    rules = write(tmp_path / "app/.codex/hooks.json", hooks)
    assert move("codex", status=1)["problems"][0].startswith(f"{rules} has rules for `GitHub`")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPENCODE_PERMISSION", {"GitHub_rm": "deny"}),
        ("OPENCODE_CONFIG_CONTENT", {"tools": {"GitHub_rm": False}}),
    ],
)
def test_opencode_still_denies_what_a_variable_denies(
    daemon, move, home, monkeypatch, variable, value
):
    write(home / ".config/opencode/opencode.json", {"mcp": {"GitHub": LOCAL}})
    monkeypatch.setenv(variable, json.dumps(value))
    assert move("opencode", status=1)["problems"][0].startswith(f"${variable} has rules")
    assert data(daemon.api.get("mcp-servers"))[0]["toolPolicy"] == deny("rm")


def test_a_disabled_entry_with_an_unset_variable_is_moved_too(daemon, move, home):
    off = {"type": "local", "command": ["x", "--key", "{env:UNSET_1}"], "enabled": False}
    off["environment"] = {"API_KEY": "{env:UNSET_2}", "GH_TOKEN": TOKEN}
    far = {"url": URL, "headers": {"Authorization": "Bearer {env:UNSET_3}"}, "enabled": False}
    entries = {"off": off, "far": far, "github": LOCAL}
    file = write(home / ".config/opencode/opencode.json", {"mcp": entries})
    move("opencode")
    enabled = {each["name"]: each["enabled"] for each in data(daemon.api.get("mcp-servers"))}
    assert enabled == {"off": False, "far": False, "github": True}
    assert list(load(file)["mcp"]) == ["github"]


@pytest.mark.parametrize(("env", "status"), [({}, 0), (GITHUB["env"], 1)])
def test_a_codex_agent_keeps_its_command_and_its_token_is_named(move, home, env, status):
    """Codex discards an agent whose file has a server without a command."""
    write(home / ".codex/config.toml", tomlkit.dumps({"mcp_servers": {"GitHub": GITHUB}}))
    text = tomlkit.dumps({"mcp_servers": {"GitHub": GITHUB | {"env": env, "enabled": False}}})
    agent = write(home / ".codex/agents/reviewer.toml", text)
    problems = move("codex", status=status)["problems"]
    assert [str(agent) in problem for problem in problems] == [True] * status
    assert agent.read_text() == text


def test_what_denies_nothing_does_not_trouble_a_move(move, home):
    write(home / ".claude.json", {"mcpServers": {"ReadMe": GITHUB}})
    skill = "description: >\n  Uses mcp__ReadMe__get\nallowed-tools:\n- mcp__ReadMe__get\n"
    write(home / ".claude/skills/a/SKILL.md", f"---\n{skill}---\n")
    write(home / ".claude/commands/a.md", "---\nallowed-tools: mcp__ReadMe__get\n---\n")
    hooks = {"hooks": {"PreToolUse": [{"matcher": "Read|Write"}]}}
    settings = write(home / ".claude/settings.json", hooks)
    assert move("claude")["problems"] == []
    assert load(settings) == hooks
