"""`autostart`."""

import json
import os
from pathlib import Path
from typing import Final

import click

from paddock_agent import runtime
from paddock_agent.cli.support.invocation import Failure, Invocation, command

# A service does not get the shell's variables. These decide which commands and state it finds.
_CARRIED: Final = ("PATH", "XDG_STATE_HOME")

_UNIT: Final = """\
# `paddock autostart` rewrites this file. Add to it with `systemctl --user edit paddock`.
[Unit]
Description=Paddock, the supervisor of your MCP servers

[Service]
Type=notify
ExecStart={program} serve
Environment={variables}
Restart=on-failure
RestartSec=1
KillMode=mixed
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


@command("autostart", examples=["paddock autostart", "paddock autostart --off"])
@click.option("--off", is_flag=True, help="Remove the unit again.")
def autostart(cli: Invocation, off: bool) -> None:
    """Have systemd start your own daemon whenever you log in.

    It writes and enables the user unit paddock.service, which runs `paddock serve` with your
    present PATH. Set flags and other variables with `systemctl --user edit paddock`. A daemon that
    is running is left alone.
    """
    if os.geteuid() == 0:
        raise Failure("cannot start root's daemon at a login; `make install` has a system unit")
    units = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")
    unit, link = units / "paddock.service", units / "default.target.wants/paddock.service"
    link.unlink(missing_ok=True)
    if off:
        unit.unlink(missing_ok=True)
        cli.report(None, "The daemon no longer starts when you log in.")
        return
    variables = (_quoted(f"{name}={os.environ[name]}") for name in _CARRIED if name in os.environ)
    program = _quoted(runtime.program_path("paddock"))
    link.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text(_UNIT.format(program=program, variables=" ".join(variables)), "utf-8")
    # This is all that `systemctl enable` does, and it needs no running service manager.
    link.symlink_to(Path("..", unit.name))
    cli.report(
        {"unit": str(unit)},
        f"Wrote {unit}. systemd starts the daemon from your next login on.\n"
        "If none is running now, run `systemctl --user start paddock`.",
    )


def _quoted(word: str) -> str:
    """systemd reads JSON's escapes, and takes a single % for a specifier."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
