"""The read, change and write by which a command alters a server's definition."""

import itertools
from collections.abc import Callable
from typing import Final

from paddock_agent.cli.support.invocation import Invocation
from paddock_agent.client import PaddockError
from paddock_protocol.servers import Material, Replacement, Server, ServerSpec

_ATTEMPTS: Final = 5


def revise(
    cli: Invocation,
    server: Server,
    change: Callable[[Server], ServerSpec],
    material: Material | None = None,
) -> Server:
    """Apply `change`, afresh if another change came between. One that alters nothing is not sent,
    since it would fence the open sessions all the same.
    """
    attempts = itertools.count(1)
    while True:
        wanted = change(server).spec_fields()
        if wanted == server.spec_fields() and material is None:
            return server
        replacement = Replacement(**wanted, material=material, revision=server.revision)
        try:
            return cli.client.update_server(server.id, replacement)
        except PaddockError as error:
            if error.code != "mcp_revision_conflict" or next(attempts) == _ATTEMPTS:
                raise
        server = cli.client.get_server(server.id)
