import itertools

import pytest

from tests.support.shared_daemon import Tenant, shared_daemon
from tests.support.sleeper import Sleeper


@pytest.fixture(scope="package")
def common_daemon():
    with shared_daemon() as daemon:
        yield daemon


@pytest.fixture
def sleeper(common_daemon, scratch):
    """Adds a server to the daemon that these tests share."""
    numbers = itertools.count()
    with Tenant(common_daemon) as tenant:
        yield lambda **options: Sleeper(tenant, scratch / str(next(numbers)), **options)
