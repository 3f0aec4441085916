import pytest

from tests.daemon.cli.conftest import daemon, lasting_daemon, offer, paddock  # noqa: F401


@pytest.fixture
def server(daemon):  # noqa: F811
    return daemon.add_scripted()
