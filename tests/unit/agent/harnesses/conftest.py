import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from paddock_agent.harnesses.importing.sources import read_source
from tests.support.harness_files import write
from tests.support.home import home  # noqa: F401

ENVIRON = {"TOKEN": "s3cret", "EMPTY": "", "API_KEY": "k3y", "NESTED": "${TOKEN}"}


@pytest.fixture
def source_of(tmp_path):
    def read(content, name="mcp.json", environ=None):
        return read_source(write(tmp_path / name, content), ENVIRON | (environ or {}))

    return read


@pytest.fixture
def read(source_of):
    """The candidate for the entry `s`, in a file with these further top-level `settings`."""

    def read(entry, name="mcp.json", key="mcpServers", environ=None, **settings):
        return read_entry(source_of({key: {"s": entry}, **settings}, name, environ), "s", "s")

    return read
