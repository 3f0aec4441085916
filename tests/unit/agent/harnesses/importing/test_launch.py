"""Where an imported command starts."""

from dataclasses import replace

import pytest
from msgspec import UNSET

from paddock_agent.harnesses.importing.entries import read_entry
from tests.support.harness_files import write

FILE = "app/.mcp.json"
KEY = {"API_KEY": "k3y"}


@pytest.fixture
def project(tmp_path):
    for name in ("server.py", "data/x", "pkg/__main__.py", "@scope/name"):
        write(tmp_path / "app" / name, "")
    return tmp_path / "app"


@pytest.mark.parametrize(
    ("words", "absolute"),
    [
        ("node build/index.js", "node P/build/index.js"),
        ("./x . ../y", "P/x P P/../y"),
        ("bin/x --config=data/x", "P/bin/x --config=P/data/x"),
        ("python server.py", "python P/server.py"),
    ],
)
def test_a_relative_path_follows_the_project_or_with_credentials_is_made_absolute(
    read, source_of, project, words, absolute
):
    command, *args = words.split()
    harmless = read({"command": command, "args": args}, FILE)
    assert (harmless.server.args, harmless.server.settings.cwd) == (args, UNSET)
    assert harmless.server.settings.project == str(project)
    source = source_of({"mcpServers": {"s": {"command": command, "args": args}}}, FILE)
    fixed = read_entry(replace(source, can_follow=False), "s", "s")
    assert (fixed.server.args, fixed.server.settings.cwd) == (args, str(project))

    trusted = read({"command": command, "args": args, "env": KEY}, FILE)
    argv = [trusted.server.command, *trusted.server.args]
    assert argv == absolute.replace("P", str(project)).split()
    assert trusted.server.settings.cwd is UNSET


@pytest.mark.parametrize("words", ["npx -y pkg", "python -m pkg.main", "uv run mine", "x data"])
def test_a_bare_word_never_leads_a_server_with_credentials_into_the_project(
    read, project, words, monkeypatch
):
    command, *args = words.split()
    monkeypatch.chdir(project)
    assert read({"command": command, "args": args}, "app/any.json").server.settings.project
    trusted = read({"command": command, "args": args, "env": KEY}, FILE)
    assert (trusted.server.args, trusted.server.settings.cwd) == (args, UNSET)
    assert "starts in a HOME of its own" in trusted.notes[0]


@pytest.mark.parametrize("env", [{}, KEY])
def test_names_of_packages_and_images_are_no_paths(read, project, env):
    args = ["-y", "@scope/name", "ghcr.io/org/image", "https://example.com/a.js", "/abs/a.js", ""]
    found = read({"command": "npx", "args": args, "env": env}, FILE)
    assert (found.server.args, found.server.settings.cwd) == (args, UNSET)


def test_a_path_in_a_variable_is_made_absolute_too(read, project):
    found = read({"command": "x", "env": KEY | {"MEMORY_FILE_PATH": "./m.json"}}, FILE)
    assert found.server.settings.env == {"MEMORY_FILE_PATH": f"{project}/m.json"}


def test_a_cwd_beside_credentials_is_kept_and_its_price_is_told(read, project):
    found = read({"command": "x", "args": ["./a"], "cwd": ".", "env": KEY}, FILE)
    assert (found.server.args, found.server.settings.cwd) == (["./a"], str(project))
    assert "can plant code" in found.notes[0]
    assert read({"command": "x", "cwd": "."}, FILE).server.settings.cwd is UNSET
