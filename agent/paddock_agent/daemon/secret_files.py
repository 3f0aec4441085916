"""Reads the files of `--secrets-dir`, and refuses those that the agent could read or replace."""

import os
import pwd
import stat
from collections.abc import Collection
from pathlib import Path
from typing import Final

from paddock_agent.agent_user import Agent
from paddock_protocol.credentials import clean_secret
from paddock_protocol.errors import ControlError
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import MaterialNames

_LARGEST_FILE: Final = 64 * 1024


class SecretFiles:
    """Without an `agent_user`, the agent is any other user who is in the harness group."""

    def __init__(self, directory: Path, agent_user: str | None, harness_group: int | None) -> None:
        self.directory = directory
        self._agents = [Agent.from_name(agent_user)] if agent_user else _other_users(harness_group)

    def version(self, folder: str, names: MaterialNames) -> dict[str, object]:
        """For each name that has a file, a value that changes with the file. It reads no file."""
        try:
            found = {name: path.stat() for name, path in self._find(folder, names).items()}
        except OSError as error:
            raise _unreadable(error) from None
        return {name: (each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items()}

    def read(self, folder: str, names: MaterialNames) -> dict[str, str]:
        """The value of each name that has a file."""
        try:
            return {name: self._read(path) for name, path in self._find(folder, names).items()}
        except OSError as error:
            raise _unreadable(error) from None

    def _find(self, folder: str, names: MaterialNames) -> dict[str, Path]:
        """Only listed files are opened, so a variable named `../x` leads nowhere."""
        try:
            listed = sorted(os.listdir(self.directory / folder))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        files = {name: _file_of(name, listed, name in names.headers) for name in names.flat()}
        paths = {name: self.directory / folder / file for name, file in files.items() if file}
        # Kubernetes removes a key's data a moment before it removes the link to it.
        return {name: path for name, path in paths.items() if path.exists()}

    def _read(self, path: Path) -> str:
        for agent in self._agents:
            _refuse_if_exposed(path, agent)
        if not stat.S_ISREG(path.stat().st_mode):
            raise _refusal(f"{path} is not a regular file")
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise _refusal(f"{path} is larger than {_LARGEST_FILE} bytes")
        try:
            value = clean_secret(content.decode())
        except UnicodeError:
            raise _refusal(f"{path} is not UTF-8 text") from None
        if not value:
            raise _refusal(f"{path} is empty")
        return value


def _other_users(group: int | None) -> list[Agent]:
    """The members of `group` other than root and the daemon, and one who has no account."""
    if group is None:
        return [Agent("", -1, frozenset(), "")]
    others = (each for each in pwd.getpwall() if each.pw_uid not in (0, os.geteuid()))
    accounts = (Agent.from_name(each.pw_name) for each in others)
    members = [each for each in accounts if group in each.groups]
    return [*members, Agent("", -1, frozenset({group}), "")]


def _refuse_if_exposed(path: Path, agent: Agent) -> None:
    if agent.can_read(path):
        raise _exposed(f"the agent can read {path}")
    # Through a link of its own, the agent could give a server any file of the daemon's.
    planted = next(
        (each for each in (path, *path.parents) if each.lstat().st_uid == agent.uid), None
    )
    if place := planted or agent.writable_part(path):
        raise _exposed(f"the agent can change {path} by writing to {place}")


def _file_of(name: str, listed: Collection[str], is_header: bool) -> str | None:
    if name in listed:
        return name
    return next((each for each in listed if is_header and each.lower() == name.lower()), None)


def _refusal(cause: str, remedy: Remedy | None = None) -> ControlError:
    return ControlError("secret_file_refused", cause, remedy=remedy)


def _exposed(cause: str) -> ControlError:
    return _refusal(cause, Remedy("protect_secret_file"))


def _unreadable(error: OSError) -> ControlError:
    return _refusal(f"cannot read {error.filename}: {error.strerror}")
