"""`autostart`."""

import json
import os
import subprocess
from pathlib import Path
from typing import Final

import click

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.frontend.text import one_line
from paddock_protocol.credentials import holds_credential
from paddock_protocol.inherited import settings_in

# Variables that begin with these give the daemon its flags and its folders.
_OWN: Final = ("PADDOCK_", "XDG_RUNTIME_DIR", "XDG_STATE_HOME")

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
    """Have systemd start your own daemon, now and whenever you log in.

    It writes and enables the user unit paddock.service, which runs `paddock serve` with your
    present PATH, PADDOCK_ variables, and settings for proxies, certificates and registries. It
    writes no password. Set those, and flags, with `systemctl --user edit paddock`. A daemon that is
    running is left alone.
    """
    if os.geteuid() == 0:
        raise Failure("cannot start root's daemon at a login; `make install` has a system unit")
    units = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")
    unit, link = units / "paddock.service", units / "default.target.wants/paddock.service"
    link.unlink(missing_ok=True)
    if off:
        unit.unlink(missing_ok=True)
        _systemctl("daemon-reload")
        cli.report(None, "The daemon no longer starts when you log in.")
        return
    variables = " ".join(_quoted(f"{name}={value}") for name, value in _variables().items())
    program = _quoted(runtime.program_path("paddock"))
    link.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text(_UNIT.format(program=program, variables=variables), "utf-8")
    # This is all that `systemctl enable` does, and it needs no running service manager.
    link.symlink_to(Path("..", unit.name))
    cli.report({"unit": str(unit)}, f"Wrote {unit}. {_start(cli.runtime_dir)}")


def _variables() -> dict[str, str]:
    """A service does not get the shell's variables, and its unit is readable by the agent."""
    carried, withheld = settings_in(os.environ)
    if withheld:
        output.warn(
            f"the unit lacks the credentials in {', '.join(withheld)}; if the daemon needs them, "
            "add them with `systemctl --user edit paddock`"
        )
    return carried | {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_OWN) and not holds_credential(name, value)
    }


def _start(runtime_dir: str) -> str:
    """Start the unit unless a daemon is running. Returns what to tell the user."""
    if failure := _systemctl("daemon-reload"):
        output.warn(one_line(f"no systemd answers for this user: {failure}"))
        return "It needs a login that starts `systemd --user`. Until then, use `paddock serve`."
    try:
        runtime.connect(runtime_dir, runtime.MCP_SOCKET).close()
    except runtime.DaemonUnreachable:
        if _systemctl("start", "paddock"):
            raise Failure(
                "the unit is enabled, but the daemon did not start; "
                "`journalctl --user -u paddock` says why"
            ) from None
        return "The daemon is running, and starts whenever you log in."
    return (
        "The daemon starts whenever you log in.\nTo use the unit now, stop any daemon that you "
        "started by hand, and run `systemctl --user restart paddock`."
    )


def _systemctl(*words: str) -> str | None:
    """Returns the reason if it fails."""
    try:
        done = subprocess.run(["systemctl", "--user", *words], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (done.stderr.strip() or "systemctl failed") if done.returncode else None


def _quoted(word: str) -> str:
    """systemd reads JSON's escapes, and takes a single % for a specifier."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
