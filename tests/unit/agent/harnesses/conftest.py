import json

import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from paddock_agent.harnesses.importing.sources import read_source
from tests.support.home import home  # noqa: F401

ENVIRON = {"TOKEN": "s3cret", "EMPTY": "", "API_KEY": "k3y", "NESTED": "${TOKEN}"}


@pytest.fixture
def source_of(tmp_path):
    def read(content, name="mcp.json"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_source(path, ENVIRON)

    return read


@pytest.fixture
def read(source_of):
    """The candidate for the entry `s`, in a file with these further top-level `settings`."""

    def read(entry, name="mcp.json", key="mcpServers", **settings):
        return read_entry(source_of({key: {"s": entry}, **settings}, name), "s", "s")

    return read
