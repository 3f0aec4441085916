"""Every test here runs for each server era and transport, and for each face and harness era."""

import dataclasses
import itertools
import uuid

import pytest

from tests.support.daemon import deny
from tests.support.eras import ALL_INPUT
from tests.support.fixture import Journal, RemoteFixture, stdio_fixture
from tests.support.harness import LEGACY, MODERN
from tests.support.shared_daemon import Tenant, shared_daemon

ERAS = ("legacy", "modern", "dual")
BACKS = [*itertools.product(("stdio", "http"), ERAS), ("sse", "legacy")]
FRONTS = list(itertools.product(("bridge", "http"), (LEGACY, MODERN)))


@dataclasses.dataclass
class Back:
    """`server` is registered with `fields`, and denies the tool `danger`."""

    transport: str
    era: str
    fields: dict
    server: dict


@pytest.fixture(scope="module")
def module_daemon():
    with shared_daemon(env={"no_proxy": "*"}) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def journal(module_daemon):
    return Journal(module_daemon.home / "journal")


@pytest.fixture(scope="module")
def remote(journal):
    with RemoteFixture("--journal", journal.path) as remote:
        yield remote


@pytest.fixture(scope="module", params=BACKS, ids="-".join)
def back(request, module_daemon, remote, journal):
    transport, era = request.param
    if transport == "stdio":
        fields = stdio_fixture("--era", era, "--journal", journal.path)
    else:
        fields = remote.at("sse" if transport == "sse" else era)
    with Tenant(module_daemon) as tenant:
        yield Back(transport, era, fields, tenant.add(**fields, toolPolicy=deny("danger")))


@pytest.fixture(params=FRONTS, ids="-".join)
def front(request):
    return request.param


@pytest.fixture
def paddock(module_daemon):
    with Tenant(module_daemon) as tenant:
        yield tenant


@pytest.fixture
def harness(paddock, back, front):
    return paddock.harness(back.server, *front, capabilities=ALL_INPUT)


@pytest.fixture
def every_front():
    """For a test that is too costly to repeat, and takes on all of them at once."""
    return FRONTS


@pytest.fixture
def tag():
    return uuid.uuid4().hex
