import pytest

from tests.support.package_registry import LAUNCHERS, PackageRegistry, entries
from tests.support.shared_daemon import shared_daemon
from tests.support.waiting import eventually

# Looking up the dates of releases takes one more run of npm, so only the tests of that do it.
ANY_AGE = "--min-release-age", 0


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return request.param


@pytest.fixture(scope="session")
def lasting_registry():
    with PackageRegistry() as registry:
        yield registry


@pytest.fixture
def registry(lasting_registry):
    yield lasting_registry
    lasting_registry.reset()


@pytest.fixture(scope="session")
def installing_daemon(lasting_registry, tmp_path_factory):
    home, work = map(tmp_path_factory.mktemp, ("home", "work"))
    env = lasting_registry.env | {"HOME": str(home)}
    with shared_daemon(*ANY_AGE, "--workdir", work, env=env) as daemon:
        yield daemon


@pytest.fixture
def daemon(request, start_daemon, registry, scratch):
    """A daemon that installs from `registry`, and has an empty store.

    With the mark `own_daemon` it is a new one, whose HOME and workdir are in `scratch`.
    """
    if request.node.get_closest_marker("own_daemon"):
        (scratch / "home").mkdir()
        (scratch / "work").mkdir()
        flags = *ANY_AGE, "--workdir", scratch / "work", "--mirror", scratch / "servers.json"
        yield start_daemon(*flags, env=registry.env | {"HOME": str(scratch / "home")})
        return
    with request.getfixturevalue("installing_daemon").borrowed() as daemon:
        yield daemon
    eventually(lambda: entries(daemon) == [])
