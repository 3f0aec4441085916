import os

import pytest

from paddock_supervisor.process import Launcher


@pytest.fixture
async def launcher(scratch, nursery):
    launcher = Launcher(str(os.geteuid()), str(scratch))
    await nursery.start(launcher.run)
    return launcher
