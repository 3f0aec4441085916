import pytest

from tests.support.oauth_bench import Bench


@pytest.fixture
async def bench(site, nursery):
    return Bench(site.url, nursery)
