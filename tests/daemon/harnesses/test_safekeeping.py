"""`harness --replace` never destroys the only copy of a credential."""

import json
import tempfile

import pytest
import tomlkit

from tests.support.daemon import data
from tests.support.harness_files import URL, write

TOKEN = "hunter22x"
GITHUB = {"command": "gh-mcp", "env": {"GH_TOKEN": TOKEN, "LOG_LEVEL": "debug"}}


def refusal(paddock, file, harness="claude"):
    before = file.read_text()
    told = paddock("harness", harness, "--replace", status=1).output
    assert file.read_text() == before
    assert TOKEN not in told
    return told


@pytest.mark.parametrize(
    ("server", "entry", "reason"),
    [
        ({"command": "gh-mcp"}, GITHUB, "lacks GH_TOKEN;"),
        ({"command": "gh-mcp", "material": {"env": {"OTHER": "x"}}}, GITHUB, "lacks GH_TOKEN;"),
        ({"command": "other", "material": {"env": {"GH_TOKEN": "x"}}}, GITHUB, "another command"),
        ({"command": "x"}, {"command": "x", "args": ["--api-key", TOKEN]}, "another command"),
        ({"command": "x"}, {"command": "x", "args": ["${UNSET}", "--token", TOKEN]}, "lacks TOKEN"),
        ({"command": "gh-mcp"}, GITHUB | {"envFile": "gone"}, "cannot be read"),
        ({"url": URL}, {"url": URL, "headers": {"X-Key": TOKEN}}, "lacks X-Key"),
        ({"url": URL}, {"url": URL, "oauth": {"clientSecret": TOKEN}}, "lacks clientSecret"),
        ({"url": URL}, {"url": URL, "headersHelper": "get-token"}, "has no headers"),
    ],
)
def test_an_entry_stays_if_paddock_lacks_its_credential(
    daemon, paddock, home, server, entry, reason
):
    daemon.add("github", **server)
    assert reason in refusal(
        paddock, write(home / ".claude.json", {"mcpServers": {"github": entry}})
    )


@pytest.mark.parametrize("static", [{}, {"X-Team": "blue"}])
@pytest.mark.parametrize(
    ("harness", "file", "login"),
    [
        ("claude", ".claude.json", {"headersHelper": "get-token"}),
        ("codex", ".codex/config.toml", {"http_headers_helper": "get-token"}),
        ("codex", ".codex/config.toml", {"auth": "chatgpt"}),
        ("gemini", ".gemini/settings.json", {"authProviderType": "google_credentials"}),
    ],
)
def test_an_entry_stays_while_only_the_harness_can_log_in(
    daemon, paddock, home, harness, file, login, static
):
    (field,) = login
    if harness == "codex":
        entry = {"url": URL, "http_headers": static, **login}
        content = tomlkit.dumps({"mcp_servers": {"s": entry}})
    else:
        content = {"mcpServers": {"s": {"url": URL, "headers": static, **login}}}
    file = write(home / file, content)
    assert f"in place of `{field}`" in paddock("import", harness).stdout
    assert f"in place of `{field}`" in refusal(paddock, file, harness)

    (server,) = data(daemon.api.get("mcp-servers"))
    headers = static | {"Authorization": "x"}
    daemon.put(server, authentication="headers", material={"headers": headers})
    paddock("harness", harness, "--replace")
    assert field not in file.read_text()


def test_an_unknown_field_may_be_a_login_of_its_own(daemon, paddock, home):
    daemon.add("docs", url=URL)
    file = write(home / ".claude.json", {"mcpServers": {"work": {"url": URL, "newLogin": "me"}}})
    assert (
        "may have other credentials" in paddock("harness", "claude", "--replace", status=1).stderr
    )
    assert "newLogin" in file.read_text()


def test_an_entry_stays_until_a_missing_value_is_given(daemon, paddock, home):
    file = write(home / ".claude.json", {"mcpServers": {"GitHub": GITHUB}})
    paddock("import", "claude")
    paddock("harness", "claude", status=1)
    exported = write(home / "export.json", paddock("export").stdout)
    data(daemon.api.put("mcp-config", json={"version": 1, "servers": []}))
    paddock("apply", exported)
    assert "has no value for GH_TOKEN" in refusal(paddock, file)

    (server,) = data(daemon.api.get("mcp-servers"))
    rotation = {"material": {"env": {"GH_TOKEN": TOKEN}}}
    data(daemon.api.put(f"mcp-servers/{server['id']}/credentials", json=rotation))
    paddock("harness", "claude", "--replace")
    assert TOKEN not in file.read_text()


@pytest.mark.parametrize(
    "entry_with",
    [
        lambda token: {"command": "x", "env": {"GH_TOKEN": token}},
        lambda token: {"url": f"{URL}?api_key={token}"},
    ],
)
@pytest.mark.parametrize("project", ["", "other"])
def test_two_entries_may_have_two_tokens(paddock, home, tmp_path, entry_with, project):
    projects = {str(tmp_path / project): {"mcpServers": {"s": entry_with("second-token")}}}
    content = {"mcpServers": {"s": entry_with(TOKEN)}, "projects": projects}
    file = write(home / ".claude.json", content)
    paddock("import", "claude")
    assert "other credentials" in paddock("harness", "claude", "--replace", status=1).stderr
    assert ("second-token" if project else TOKEN) in file.read_text()


@pytest.mark.parametrize(
    ("harness", "file", "content", "store", "grants"),
    [
        (
            *("claude", ".claude.json", {"mcpServers": {"s": {"type": "http", "url": URL}}}),
            *(".claude/.credentials.json", '{"mcpOAuth": {"s|1f": {"accessToken": "%s"}}}'),
        ),
        (
            *("codex", ".codex/config.toml", f'mcp_servers.s.url = "{URL}"'),
            *(".codex/.credentials.json", '{"s|1f": {"server_name": "s", "access_token": "%s"}}'),
        ),
        (
            *("gemini", ".gemini/settings.json", {"mcpServers": {"s": {"httpUrl": URL}}}),
            ".gemini/mcp-oauth-tokens.json",
            '[{"serverName": "s", "token": {"accessToken": "%s"}}]',
        ),
        (
            *("opencode", ".config/opencode/opencode.json", {"mcp": {"s": {"url": URL}}}),
            *(".local/share/opencode/mcp-auth.json", '{"s": {"tokens": {"accessToken": "%s"}}}'),
        ),
    ],
)
def test_a_login_stays_until_paddock_has_a_way_in(
    daemon, paddock, home, harness, file, content, store, grants
):
    file, store = write(home / file, content), write(home / store, grants % TOKEN)
    assert "needs `paddock login`" in paddock("import", harness).stdout
    assert "run `paddock login s`" in refusal(paddock, file, harness)
    assert TOKEN in store.read_text()

    (server,) = data(daemon.api.get("mcp-servers"))
    daemon.put(server, authentication="headers", material={"headers": {"Authorization": "x"}})
    paddock("harness", harness, "--replace")
    assert TOKEN not in store.read_text()


def test_a_header_that_went_with_a_login_does_not_replace_it(daemon, paddock, home):
    entry = {"type": "http", "url": URL, "headers": {"X-Team": "blue"}}
    file = write(home / ".claude.json", {"mcpServers": {"s": entry}})
    store = write(home / ".claude/.credentials.json", {"mcpOAuth": {"s|1": {"accessToken": TOKEN}}})
    paddock("import", "claude")
    config = data(daemon.api.get("mcp-servers/s/config"))
    assert (config["authentication"], config["materialNames"]["headers"]) == ("oauth", ["X-Team"])
    assert "is not logged in" in refusal(paddock, file)
    assert TOKEN in store.read_text()


def test_claudes_stored_client_secret_is_imported_and_then_removed(daemon, paddock, home):
    """The key and the layout are those that `claude mcp add --client-secret` wrote."""
    entry = {"type": "http", "url": "http://127.0.0.1:9/mcp", "oauth": {"clientId": "cid"}}
    secrets = {"mcpOAuthClientConfig": {"My_Far|e49b00bf48cb4d25": {"clientSecret": TOKEN}}}
    store = write(home / "moved/.credentials.json", secrets)
    env = {"CLAUDE_SECURESTORAGE_CONFIG_DIR": str(store.parent)}

    def imported(entry):
        data(daemon.api.put("mcp-config", json={"version": 1, "servers": []}))
        write(home / ".claude.json", {"mcpServers": {"My_Far": entry}})
        paddock("import", "claude", env=env)
        (server,) = data(daemon.api.get("mcp-servers"))
        return data(daemon.api.get(f"mcp-servers/{server['id']}/credentials"))["stored"]

    assert imported(entry | {"url": URL}) == []
    assert imported(entry) == ["clientSecret"]
    paddock("harness", "claude", "--replace", env=env)
    assert json.loads(store.read_text()) == {"mcpOAuthClientConfig": {}}


def test_an_env_file_is_found_from_a_subfolder_and_named(paddock, tmp_path):
    entry = {"command": "x", "envFile": ".env"}
    file = write(tmp_path / "app/.mcp.json", {"mcpServers": {"s": entry}})
    write(tmp_path / "app/.env", f"GH_TOKEN={TOKEN}")
    paddock("import", file)
    flags = ("--replace", "--file", file, "--project", tmp_path / "app/sub")
    assert ".env still holds the variables of `s`" in paddock("harness", "claude", *flags).stderr


def test_a_server_named_like_opencodes_table_destroys_no_entry(daemon, paddock, home):
    daemon.add("servers", command="x")
    content = {"mcp": {"servers": {"mine": {"type": "local", "command": ["y", TOKEN]}}}}
    file = write(home / ".config/opencode/opencode.json", content)
    assert "cannot register `servers`" in refusal(paddock, file, "opencode")


def test_the_only_lasting_copy_of_a_key_stays_unless_that_is_confirmed(start_daemon, home, scratch):
    secrets = scratch / "secrets"
    (secrets / "filed").mkdir(parents=True)
    (secrets / "filed/GH_TOKEN").write_text(TOKEN)
    (secrets / "unfiled").mkdir()
    (secrets / "unfiled/GH_TOKEN").write_text(TOKEN)
    (secrets / "unfiled/OTHER_TOKEN").write_text(TOKEN)
    entries = {
        "github": GITHUB,
        "unfiled": {"command": "unfiled-mcp", "env": {"GH_TOKEN": TOKEN, "OTHER_TOKEN": TOKEN}},
        "filed": {"command": "filed-mcp", "env": {"GH_TOKEN": TOKEN}},
        "referred": {"command": "referred-mcp", "env": {"GH_TOKEN": "${FROM_THE_SHELL}"}},
        "plain": {"command": "plain-mcp"},
    }
    file = write(home / ".claude.json", {"mcpServers": entries})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        daemon = start_daemon("--state-dir", f"{memory}/state", "--secrets-dir", secrets)
        variables = {"FROM_THE_SHELL": "another-token"}
        assert daemon.cli("import", "claude", env=variables).returncode == 0
        from_files = {"fromFiles": True}
        data(daemon.api.put("mcp-servers/unfiled/credentials", json=from_files))
        (secrets / "unfiled/GH_TOKEN").unlink()
        for name in "filed", "unfiled":
            data(daemon.api.put(f"mcp-servers/{name}/credentials", json=from_files))
        words = "harness", "claude", "--replace", "--json"

        done = daemon.cli(*words, env=variables)
        retired = {each["entry"] for each in json.loads(done.stdout)["retired"]}
        assert (done.returncode, retired) == (1, {"filed", "referred", "plain"})
        assert json.loads(file.read_text())["mcpServers"]["github"] == GITHUB
        assert TOKEN not in done.stdout + done.stderr

        assert daemon.cli(*words, "--yes").returncode == 0
        assert TOKEN not in file.read_text()


@pytest.mark.parametrize(
    "entry_with",
    [
        lambda token: {"command": "x", "env": {"GH_TOKEN": token}},
        lambda token: {"command": "x", "args": ["--api-key", token]},
        lambda token: {"url": f"{URL}?api_key={token}"},
        lambda token: {"url": URL, "headers": {"Authorization": f"Bearer {token}"}},
        lambda token: {"url": URL, "oauth": {"clientId": "c", "clientSecret": token}},
    ],
)
def test_a_key_that_was_changed_after_the_import_stays(paddock, home, entry_with):
    file = write(home / ".claude.json", {"mcpServers": {"s": entry_with("imported-token")}})
    paddock("import", "claude", "--yes")
    write(file, {"mcpServers": {"s": entry_with(TOKEN)}})
    assert "`paddock rotate s`" in refusal(paddock, file)
    write(file, {"mcpServers": {"s": entry_with("imported-token")}})
    paddock("harness", "claude", "--replace")
    assert "imported-token" not in file.read_text()


def test_harness_access_alone_cannot_tell_a_right_key_from_a_wrong_one(daemon, paddock, home):
    file = write(home / ".claude.json", {"mcpServers": {"github": GITHUB}})
    paddock("import", "claude")
    (only_mcp := home / "run").mkdir()
    (only_mcp / "mcp.sock").symlink_to(daemon.runtime_dir / "mcp.sock")
    words = "harness", "claude", "--replace", "--runtime-dir", only_mcp
    right = daemon.cli(*words)
    write(file, file.read_text().replace(TOKEN, "a-wrong-guess"))
    wrong = daemon.cli(*words)
    assert (wrong.returncode, wrong.stdout, wrong.stderr) == (1, right.stdout, right.stderr)
    assert "--yes" in right.stderr and "a-wrong-guess" in file.read_text()
    assert daemon.cli(*words, "--yes").returncode == 0
    assert "a-wrong-guess" not in file.read_text()
