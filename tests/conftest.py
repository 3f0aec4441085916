import contextlib
import signal
import tempfile
from pathlib import Path

import pytest

from paddock_supervisor.process.keeper.home import remove_tree
from tests.support.daemon import Daemon
from tests.support.family import Family
from tests.support.oauth_provider import ProtectedServer, Provider
from tests.support.shared_daemon import shared_daemon
from tests.support.standin import StandIn


def pytest_addoption(parser):
    parser.addoption("--tasks-only", action="store_true", help="make every call wait once")


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, which the tests of Ctrl-C would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("tasks_only"):
        Daemon.patches = ("tasks-only",)


@pytest.fixture
def scratch():
    """A directory whose path is short enough for a Unix socket."""
    path = Path(tempfile.mkdtemp(prefix="paddock-"))
    yield path
    # It may hold a package store, whose folders are read-only.
    remove_tree(str(path))


@pytest.fixture
def start_daemon(scratch):
    """Starts real daemons, each in its own directory, and stops them after the test."""
    with contextlib.ExitStack() as stack:

        def start(*flags, home="daemon", **options):
            return stack.enter_context(Daemon(scratch / home, *flags, **options))

        yield start


@pytest.fixture(scope="session")
def lasting_daemon(pytestconfig):
    # The first test to need it may be in another folder. With that as its `--workdir`, the checks
    # and the bridges of later tests would each get a process of their own.
    with shared_daemon("--workdir", pytestconfig.invocation_params.dir) as daemon:
        yield daemon


@pytest.fixture
def daemon(request):
    """The daemon that tests share, with no servers. The mark `own_daemon` gives a new one."""
    if request.node.get_closest_marker("own_daemon"):
        yield request.getfixturevalue("start_daemon")()
    else:
        # The servers are removed before the files that they use.
        request.getfixturevalue("scratch")
        with request.getfixturevalue("lasting_daemon").borrowed() as daemon:
            yield daemon


@pytest.fixture(params=["bridge", "http"])
def face(request):
    return request.param


@pytest.fixture
def family(scratch):
    return Family(scratch / "witness")


@pytest.fixture
def stand_in():
    with StandIn() as server:
        yield server


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def site(provider):
    with ProtectedServer(provider) as site:
        yield site


@pytest.fixture
def no_inherited_proxy(monkeypatch):
    for scheme in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{scheme}_proxy", raising=False)
        monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)
