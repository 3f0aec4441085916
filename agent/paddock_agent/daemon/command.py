"""The flags of `paddock serve`. The daemon itself is imported only when it is to run."""

import grp
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from paddock_agent import runtime
from paddock_agent.daemon.options import Address, Options, is_in_root_filesystem

_ADDRESS: Final = re.compile(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})")
# Any of these shows that the daemon serves a sandbox, whose disk may be in snapshots.
_SANDBOX_FLAGS: Final = (
    *("environment", "runtime_dir", "state_dir"),
    *("mirror", "server_user", "control_token_file"),
)

_EXAMPLES: Final = """\b
Examples:
  paddock serve
  paddock serve --server-user mcp --agent-user agent --harness-group agent --state-dir /mnt/paddock
"""


def _address(text: str) -> Address | None:
    if text == "off":
        return None
    match = _ADDRESS.fullmatch(text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is neither HOST:PORT nor off")
    return Address(match[1] or match[2], int(match[3]))


def _group(name: str) -> int:
    try:
        is_gid = name.isdecimal() and int(name) < 2**32 - 1
        return int(name) if is_gid else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {name!r}") from None


def _uids(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,10})-([0-9]{1,10})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) < 2**31:
        raise ValueError(f"{text!r} is not FIRST-LAST, with 0 < FIRST <= LAST < 2147483648")
    return range(int(match[1]), int(match[2]) + 1)


def _url(text: str) -> str:
    parts = urlsplit(text)
    if not parts.scheme or not (parts.netloc or parts.path) or parts.fragment:
        raise ValueError(f"{text!r} is not an absolute URL without a fragment")
    return text


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86_400:
        raise ValueError("must be more than 0 and at most 86400")
    return float(text)


def _days(text: str) -> float:
    if not 0 <= float(text) <= 3650:
        raise ValueError("must be from 0 to 3650")
    return float(text)


def _absolute(text: str) -> Path:
    return Path(os.path.abspath(text))


def _flag(
    name: str, metavar: str, convert: Any, summary: str, default: str | None = None, **more: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        f"--{name}",
        metavar=metavar,
        type=convert,
        default=default,
        help=summary,
        envvar="PADDOCK_" + name.upper().replace("-", "_"),
        show_default=True,
        show_envvar=True,
        **more,
    )


@click.command(epilog=_EXAMPLES)
@_flag("environment", "ID", str, "The one Environment that this daemon serves.", "local")
@_flag("runtime-dir", "DIR", _absolute, "Sockets and tokens; /run/paddock for root.")
@_flag("state-dir", "DIR", _absolute, "The database, with the secrets. Keep it out of snapshots.")
@_flag("mirror", "FILE|off", str, "Secret-free copy of the configuration; off if a DIR is given.")
@_flag("control-listen", "HOST:PORT|off", _address, "The control API over TCP.", "off")
@_flag("mcp-listen", "HOST:PORT|off", _address, "MCP over Streamable HTTP.", "127.0.0.1:7421")
@_flag("control-token-file", "FILE", _absolute, "The control plane's own token.")
@_flag("baseline", "FILE", _absolute, "Which servers are allowed, and rules and limits for all.")
@_flag("secrets-dir", "DIR", _absolute, "Servers' keys as files: DIR/SERVER/NAME.")
@_flag(
    "mcp-auth",
    "token|none",
    click.Choice(["token", "none"]),
    "With none, local callers need no token for MCP over HTTP.",
    "token",
)
@_flag("server-user", "USER", str, "Who runs stdio commands. Root starts none without it.")
@_flag("agent-user", "USER", str, "The agent's account. Servers without secrets run as it.")
@_flag("server-uids", "FIRST-LAST", _uids, "A server with secrets gets one each.", "60706-61183")
@_flag("server-homes", "DIR", _absolute, "Holds their HOMEs; /var/lib/paddock-homes for root.")
@_flag(
    "server-packages", "DIR", _absolute, "Installed packages; paddock-packages beside the homes."
)
@_flag("min-release-age", "DAYS", _days, "Prefer releases that are this old.", "3")
@_flag("home-template", "DIR", _absolute, "Copied into each new HOME. Only root may write to it.")
@_flag("pass-env", "NAME", str, "A variable or pattern that every server gets.", multiple=True)
@_flag("harness-group", "GROUP", _group, "Who may use mcp.sock and read harness.token.")
@_flag("operator-group", "GROUP", _group, "Who else may use control.sock and read its token.")
@_flag("workdir", "DIR", _absolute, "Where commands start if no session names a folder.")
@_flag("connect-timeout", "SECONDS", _seconds, "The wait for a handshake or a listing.", "30")
@_flag("audit-size", "MIB", click.IntRange(1, 4096), "The audit trail's room in --state-dir.", "32")
@_flag("audit-log", "FILE", _absolute, "Also append every event here. SIGHUP reopens it.")
@_flag(
    "oauth-redirect-uri",
    "URL",
    _url,
    "Where an OAuth provider sends the browser.",
    "http://127.0.0.1:7422/callback",
)
@_flag("oauth-client-metadata-url", "URL", _url, "A Client ID Metadata Document to use.")
@click.option("--json", is_flag=True, expose_value=False, help="No effect: the log is JSON.")
def serve(**flags: Any) -> None:
    """Run the daemon."""
    options = options_from(**flags)
    if options.is_personal:
        options = _with_room_on_disk(options)
    if flags["state_dir"] is None and not options.is_personal:
        _refuse_root_filesystem(options.state_dir)
    from paddock_agent.daemon.main import CannotServe, run

    try:
        run(options)
    except CannotServe as error:
        raise click.ClickException(str(error)) from None


def options_from(
    runtime_dir: Path | None,
    state_dir: Path | None,
    mirror: str | None,
    workdir: Path | None,
    server_homes: Path | None,
    server_packages: Path | None,
    **flags: Any,
) -> Options:
    """Fill in the defaults of the flags of `serve`, which `prepare` takes too."""
    source_of = click.get_current_context().get_parameter_source
    is_personal = os.geteuid() != 0 and all(
        source_of(flag) is ParameterSource.DEFAULT for flag in _SANDBOX_FLAGS
    )
    if mirror is None:
        mirror = "off" if runtime_dir or state_dir else _default_mirror()
    if is_personal:
        state_dir = _absolute(mirror).with_name("state")
    runtime_dir = runtime_dir or Path(runtime.own_dir())
    server_homes = server_homes or _default_homes(flags["server_user"])
    return Options(
        runtime_dir=runtime_dir,
        state_dir=state_dir or runtime_dir / "state",
        mirror=None if mirror == "off" else _absolute(mirror),
        workdir=str(workdir or os.getcwd()),
        server_homes=server_homes,
        server_packages=server_packages or server_homes.parent / "paddock-packages",
        is_personal=is_personal,
        takes_any_port=is_personal and source_of("mcp_listen") is ParameterSource.DEFAULT,
        **flags,
    )


def _with_room_on_disk(options: Options) -> Options:
    """A container's user may have no HOME that it can write to. Its state then stays in memory."""
    folder = options.state_dir.parent
    # With `parents=True`, a umask of 002 would let the group write above the keys and the mirror.
    for each in (*reversed(folder.parents), folder):
        with suppress(OSError):
            each.mkdir(0o700)
    if os.access(folder, os.W_OK) or os.path.exists(options.state_dir):
        return options
    return replace(options, state_dir=options.runtime_dir / "state", is_personal=False)


def _default_mirror() -> str:
    if os.geteuid() == 0:
        return "/var/lib/paddock/servers.json"
    return f"{_state_home()}/paddock/servers.json"


def _default_homes(server_user: str | None) -> Path:
    """Servers that run as other users could not enter a folder in the daemon's own home."""
    if os.geteuid() == 0 or server_user:
        return Path("/var/lib/paddock-homes")
    return _absolute(f"{_state_home()}/paddock-homes")


def _state_home() -> str:
    return os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")


def _refuse_root_filesystem(state_dir: Path) -> None:
    if is_in_root_filesystem(state_dir):
        raise click.ClickException(
            f"cannot keep secrets in {state_dir}: it is on the root filesystem, and so in every "
            "snapshot; give --state-dir, best on a tmpfs or a volume"
        )
