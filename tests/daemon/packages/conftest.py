import pytest

from tests.support.package_registry import LAUNCHERS, PackageRegistry


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return request.param


@pytest.fixture
def registry():
    with PackageRegistry() as registry:
        yield registry


@pytest.fixture
def daemon(start_daemon, registry, scratch):
    """A daemon that installs from `registry`, and whose servers have a HOME of the test's own."""
    (scratch / "home").mkdir()
    (scratch / "work").mkdir()
    flags = "--workdir", scratch / "work", "--mirror", scratch / "servers.json"
    return start_daemon(*flags, env=registry.env | {"HOME": str(scratch / "home")})
