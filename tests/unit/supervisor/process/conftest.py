import pytest

from tests.support.launching import own_launcher


@pytest.fixture
async def launcher(scratch, nursery):
    launcher = own_launcher(scratch)
    await nursery.start(launcher.run)
    return launcher
