"""Who runs a server: a uid of its own, the agent's user, or the user that servers share."""

import grp
import os
import pwd
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final, NamedTuple

from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import RunAs
from paddock_supervisor.state.records import ServerRecord

from .failure import CannotStart
from .homes import Homes

CAPABILITIES_TO_SWITCH: Final = {"CAP_KILL": 5, "CAP_SETGID": 6, "CAP_SETUID": 7}


class Ids(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


@dataclass(frozen=True)
class Account:
    run_as: RunAs
    name: str
    home: str
    ids: Ids | None
    """None if the daemon cannot switch users, so that the server keeps the daemon's ids."""
    has_own_home: bool = False
    """Whether `home` is for this server alone. It is made at the first start."""
    is_installer: bool = False

    @property
    def uid(self) -> int:
        return self.ids.uid if self.ids else os.geteuid()


class Users:
    """The accounts that run servers. `are_separate` is whether servers can have different uids.

    `socket_groups` give access to the daemon's sockets, so no `agent` server gets them.
    """

    def __init__(
        self,
        server_user: str | None,
        agent_user: str | None,
        homes: Homes,
        socket_groups: Collection[int | None] = (),
    ) -> None:
        self.homes = homes
        self.shared = _find(server_user, "server")
        # A server that runs as root, or as the daemon, could reach any other whatever its uid.
        self.are_separate = self.shared.uid not in (0, os.geteuid())
        self.agent = None if agent_user is None else self._find_agent(agent_user, socket_groups)
        self._is_root_by_default = server_user is None and os.geteuid() == 0

    def require_server_user(self) -> None:
        """Commands run as root only if `--server-user root` asks for that."""
        if self._is_root_by_default:
            remedy = Remedy("set_daemon_flag", values=("--server-user USER",))
            raise CannotStart("cannot start stdio commands as root, unless it is named", remedy)

    def account_of(self, record: ServerRecord) -> Account:
        """The account that runs this server. A private server is given a uid if it has none."""
        if self.are_separate and record.run_as == "private":
            assert self.shared.ids
            uid = self.homes.uid_of(record.key, _is_unused)
            ids = Ids(uid, uid, self.shared.ids.groups)
            return Account("private", _name_of(uid), self.homes.of_uid(uid), ids, True)
        account = self.agent if self.are_separate and record.run_as == "agent" else self.shared
        if account is None:
            raise CannotStart(
                "its runAs is agent, and the daemon does not know the agent's user",
                Remedy("set_daemon_flag", values=("--agent-user USER",)),
            )
        if record.confinement.files:
            home = self.homes.of_shared_uid(record.key, account.uid)
            return replace(account, home=home, has_own_home=True)
        return account

    def installer(self, slot: int) -> Account:
        """An account for package managers, with a HOME and, if possible, a uid of its own."""
        key = f"installer-{slot}"
        if not self.are_separate:
            home = self.homes.of_shared_uid(key, self.shared.uid)
            return replace(self.shared, home=home, has_own_home=True, is_installer=True)
        uid = self.homes.uid_of(key, _is_unused)
        # It has none of the servers' groups, through which it could reach the workspace.
        ids = Ids(uid, uid, [])
        return Account("private", _name_of(uid), self.homes.of_uid(uid), ids, True, True)

    def usual_account_of(self, account: Account) -> Account:
        """The account that a server would have without a key or a file limit."""
        return self.shared if account.uid == self.shared.uid else self.agent or self.shared

    def known_account_of(self, record: ServerRecord) -> Account | None:
        """Like `account_of`, but None for a remote server or one that would need a new uid."""
        if not record.tenancy:
            return None
        if (
            self.are_separate
            and record.run_as == "private"
            and not self.homes.known_uid_of(record.key)
        ):
            return None
        with suppress(CannotStart):
            return self.account_of(record)
        return None

    def describe_move(self, old: ServerRecord | None, new: ServerRecord) -> str:
        """The event text for a server made private. If `old` is None, it ran as the shared user."""
        before = ((old and self.known_account_of(old)) or self.shared).home
        if not self.are_separate:
            return f"it is private now, but one user runs all servers here: its HOME stays {before}"
        try:
            after = self.account_of(new)
            place = f"uid {after.uid}, with the HOME {after.home}"
        except CannotStart:
            place = "a uid of its own"
        return f"it now runs under {place}; what it kept in its old HOME, {before}, stays there"

    def _find_agent(self, user: str, socket_groups: Collection[int | None]) -> Account:
        agent = _find(user, "agent")
        if not (agent.ids and self.shared.ids):
            return agent
        uid, gid, groups = agent.ids
        gid = self.shared.ids.gid if gid in socket_groups else gid
        groups = [group for group in groups if group not in socket_groups]
        return replace(agent, ids=Ids(uid, gid, groups))


def _name_of(uid: int) -> str:
    """The name that systemd/sysusers.conf gives this uid."""
    return f"paddock-{uid}"


def _is_unused(number: int) -> bool:
    """Whether no other account has it, as a uid or as a gid."""
    for look_up in pwd.getpwuid, grp.getgrgid:
        try:
            if look_up(number)[0] != _name_of(number):
                return False
        except KeyError:
            continue
    return number not in (os.geteuid(), os.getegid())


def _find(user: str | None, role: RunAs) -> Account:
    """The account with this name or number, or the daemon's own if `user` is None."""
    own_uid = os.geteuid()
    wanted = str(own_uid) if user is None else user
    try:
        entry = pwd.getpwuid(int(wanted)) if wanted.isdecimal() else pwd.getpwnam(wanted)
    except (KeyError, OverflowError):
        if user is not None:
            raise CannotStart(f"cannot run commands as {user}: no such user") from None
        # Containers often run under a uid that has no entry.
        return Account(role, wanted, os.environ.get("HOME", "/"), None)

    is_own = entry.pw_uid == own_uid
    missing = _missing_capabilities()
    if missing and not is_own:
        raise CannotStart(
            f"cannot run commands as {user}, the --{role}-user: the daemon lacks "
            f"{', '.join(missing)}, which it must have as root or as ambient capabilities"
        )
    home = os.environ.get("HOME", entry.pw_dir) if is_own else entry.pw_dir
    ids = Ids(entry.pw_uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(role, entry.pw_name, home, None if missing else ids)


def _missing_capabilities() -> list[str]:
    """The keeper does the switching, so only what survives an exec counts."""
    field = b"\nCapEff:" if os.geteuid() == 0 else b"\nCapAmb:"
    value = Path("/proc/self/status").read_bytes().partition(field)[2].split()
    held = int(value[0], 16) if value else 0
    return [name for name, bit in CAPABILITIES_TO_SWITCH.items() if not held >> bit & 1]
