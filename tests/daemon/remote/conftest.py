import pytest

from tests.support.shared_daemon import Tenant, shared_daemon


@pytest.fixture(scope="module")
def module_daemon():
    with shared_daemon(env={"no_proxy": "*"}) as daemon:
        yield daemon


@pytest.fixture
def paddock(module_daemon, stand_in):
    with Tenant(module_daemon) as tenant:
        yield tenant


@pytest.fixture
def harness(paddock, stand_in):
    """A legacy harness whose server, the stand-in, has finished its handshake."""
    harness = paddock.connect(url=stand_in.url)
    assert harness.tool_names() == ["echo"]
    return harness
