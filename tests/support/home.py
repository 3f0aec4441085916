"""A conftest that imports `home` keeps its tests away from the real harness files."""

import pytest

MOVING_VARIABLES = (
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
    *("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR", "CLAUDE_SECURESTORAGE_CONFIG_DIR"),
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch HOME, for this process and for the commands that it starts."""
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    for variable in MOVING_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    return path
