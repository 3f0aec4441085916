"""`prepare`."""

import os
import sys
from typing import Any, BinaryIO

import click

from paddock_agent.cli.support import output
from paddock_agent.daemon.command import options_from, serve
from paddock_agent.frontend.text import Styled
from paddock_protocol.config import Configuration
from paddock_protocol.errors import ControlError
from paddock_protocol.remedies import explain
from paddock_protocol.shapes import decode

_EXAMPLES = """\b
Examples:
  paddock prepare servers.json
  paddock prepare servers.json --server-user paddock-server --agent-user agent --workdir /workspace
"""


@click.command(epilog=_EXAMPLES, params=[each for each in serve.params if each.name != "json"])
@click.argument("file", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def prepare(file: BinaryIO, as_json: bool, **flags: Any) -> None:
    """Install and list an export's servers, for an image.

    Give it the flags that the daemon will have. It writes the mirror, and needs no running daemon.
    """
    from paddock_agent.daemon.prepare import CannotServe, run

    options = options_from(**flags)
    try:
        configuration = decode(file.read(), Configuration)
    except ControlError as error:
        advice = "it takes what `paddock export` prints"
        raise click.ClickException(f"cannot prepare the file: {error.cause}; {advice}") from None
    try:
        servers = run(options, configuration, lambda name, step: output.note(f"{name}: {step}"))
    except CannotServe as error:
        raise click.ClickException(f"cannot prepare: {error}") from None
    if os.path.exists(database := options.state_dir / "paddock.db"):
        output.warn(f"a daemon ignores the mirror while it has the database {database}")
    if as_json:
        output.say_json(servers)
    else:
        for server in servers:
            package = f" ({server.package.name} {server.package.version})" if server.package else ""
            text = f"{server.tools} tool{'s' * (server.tools != 1)} remembered"
            if server.cause:
                label = "failed" if server.outcome == "failed" else "not listed"
                # No daemon runs during a build, so the advice is about the file, not a command.
                text = f"{label}: {explain(server.cause, server.remedy, 'api')}"
            output.say(Styled(server.name, "bold"), f"{package}: {text}")
        output.note(f"The mirror is {options.mirror}.")
    sys.exit(any(server.outcome == "failed" for server in servers))
