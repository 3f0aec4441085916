"""A conftest that imports `home` keeps its tests away from the real harness files."""

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch HOME, for this process and for the commands that it starts."""
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.chdir(tmp_path)
    return path
