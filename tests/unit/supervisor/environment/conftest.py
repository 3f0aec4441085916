import contextlib
import json
import sys

import pytest

from paddock_protocol import shapes
from paddock_protocol.servers import Definition
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.environment.environment import open_environment
from paddock_supervisor.environment.services import Services
from paddock_supervisor.packages.installer import Installer
from paddock_supervisor.packages.store import PackageStore
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.store import open_state
from tests.support.daemon import SERVERS, definition
from tests.support.launching import own_launcher


@pytest.fixture
async def environment(scratch, mock_clock):
    mock_clock.rate = 1
    launcher = own_launcher(scratch)
    installer = Installer(launcher, PackageStore(scratch / "packages"))
    services = Services(launcher, installer, Redactor(), 30, "")
    store, contents = open_state(scratch / "state", Mirror(None), "local", None)
    with contextlib.closing(store):
        async with open_environment(services, store, Mirror(None), contents) as environment:
            body = definition("s", command=sys.executable, args=[str(SERVERS / "scripted.py")])
            await environment.editor.create(shapes.decode(json.dumps(body).encode(), Definition))
            yield environment
