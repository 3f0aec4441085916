"""Which servers are locked, confined and brokered, in a few words each."""

from typing import Final

from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.frontend.wording import NOTHING
from paddock_protocol.confinement import Confinement
from paddock_protocol.package_commands import request_of
from paddock_protocol.servers import Server
from paddock_protocol.status import ServerStatus

HEADINGS: Final = ("LOCKED", "CONFINED", "BROKERED")

_NO: Final = Styled("no", "yellow")


def summary(status: ServerStatus) -> Cell:
    """One cell for all three. A remote server has no process, so none of them applies to it."""
    if status.transport != "stdio":
        return NOTHING
    limits = status.confinement or Confinement()
    parts = _limited_parts(limits)
    words = [
        f"{status.package.version} locked" if status.package else "",
        "confined" if len(parts) == 2 else "".join(f"{part} only" for part in parts),
        "brokered" if limits.broker else "",
    ]
    return Styled(", ".join(filter(None, words)) or "none", _style(parts))


def details(server: Server, status: ServerStatus) -> list[Cell]:
    """A stdio server's cells under `HEADINGS`. A dash means that there is nothing to protect."""
    limits = status.confinement or Confinement()
    parts = _limited_parts(limits)
    locked: Cell = _NO if status.not_locked else NOTHING
    if status.package:
        locked = Styled(status.package.version, "green")
    elif request_of(server.command, server.args) and not status.not_locked:
        locked = Styled("at first start", "dim")
    brokered: Cell = _NO if server.credential_configured else NOTHING
    if limits.broker:
        brokered = Styled(", ".join(limits.broker), "green")
    return [locked, Styled(", ".join(parts) or "no", _style(parts)), brokered]


def lacks_credentials(server: Server, status: ServerStatus) -> bool:
    """Whether it waits for a secret or a login, so that a check would say nothing about it."""
    needs_login = server.authentication == "oauth" and not server.credential_configured
    return bool(status.missing) or needs_login


def _limited_parts(limits: Confinement) -> list[str]:
    return [part for part in ("files", "network") if getattr(limits, part)]


def _style(limited_parts: list[str]) -> str:
    return "green" if len(limited_parts) == 2 else "yellow"
