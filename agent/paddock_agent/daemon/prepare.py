"""Runs an Environment that has no listeners, for as long as it takes to prepare its servers."""

import os
import pwd
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import trio

from paddock_agent.daemon.main import make_services
from paddock_agent.daemon.options import Options
from paddock_agent.daemon.runtime_dir import is_in_use
from paddock_protocol.config import Configuration
from paddock_protocol.errors import ControlError
from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.environment.environment import open_environment
from paddock_supervisor.environment.preparing import PreparedServer, Progress, prepare
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.daemon_user import become_daemon_user
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.store import open_state

__all__ = ["CannotServe", "PreparedServer", "run"]


def run(options: Options, configuration: Configuration, progress: Progress) -> list[PreparedServer]:
    """No token or key may be left in the image, so the state is temporary and no key is read."""
    if options.mirror is None:
        raise CannotServe("the mirror is off, and a sandbox would start with no servers")
    try:
        if is_in_use(options.runtime_dir):
            raise CannotServe(f"a daemon is running at {options.runtime_dir}")
        _act_as_the_daemon(options.server_homes, options.mirror)
        with tempfile.TemporaryDirectory(prefix="paddock-prepare-") as folder:
            options = replace(options, state_dir=Path(folder), audit_log=None, secrets_dir=None)
            outcome = trio.run(_prepare, options, configuration, progress)
    except (CannotStart, OSError, sqlite3.Error) as error:
        raise CannotServe(str(error)) from None
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    if isinstance(outcome, ControlError):
        raise CannotServe(outcome.message)
    return outcome


def _act_as_the_daemon(homes: Path, mirror: Path) -> None:
    """The unit's daemon is not root and cannot chown, so its files must be made by its own user."""
    if os.geteuid() != 0 or not homes.exists() or (uid := homes.stat().st_uid) == 0:
        return
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        raise CannotServe(f"{homes} belongs to uid {uid}, which has no account") from None
    if not mirror.parent.exists():
        mirror.parent.mkdir(0o700, parents=True)
        os.chown(mirror.parent, uid, user.pw_gid)
    become_daemon_user(user)


async def _prepare(
    options: Options, configuration: Configuration, progress: Progress
) -> list[PreparedServer] | ControlError:
    """A refusal is returned, since the Environment's nurseries would wrap it in groups."""
    services, mirror = make_services(options, Redactor()), Mirror(options.mirror)
    # It starts from the mirror that is there, so that servers keep their locks, uids and HOMEs.
    store, contents = open_state(options.state_dir, mirror, options.environment, None)
    with closing(store):
        async with open_environment(services, store, mirror, contents) as environment:
            try:
                results = await prepare(environment, configuration, progress)
            except ControlError as refusal:
                return refusal
    if mirror.stale:
        raise CannotServe(f"the mirror {mirror.path} cannot be written")
    return results
