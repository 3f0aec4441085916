"""Adds and calls tests/servers/resident.py."""

import json
import sys

from tests.support.daemon import SERVERS, data
from tests.support.harness import text_of


def add_resident(daemon, *args, name="resident", diary=None, material=None, **settings):
    server = daemon.add(
        name, command=sys.executable, args=["-S", str(SERVERS / "resident.py"), *args]
    )
    settings |= {"env": {"DIARY": str(diary)}} if diary else {}
    change(daemon, server, settings=settings, **({"material": material} if material else {}))
    return server


def change(daemon, server, **patch):
    return data(daemon.api.patch(f"mcp-servers/{server['id']}/config", json=patch))


def ask(harness, tool="where", arguments=None, **params):
    return json.loads(text_of(harness.call(tool, arguments, **params)))
