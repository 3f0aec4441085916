import pytest


@pytest.fixture
def server(daemon, site):
    return daemon.add("notes", url=site.url, authentication="oauth")
