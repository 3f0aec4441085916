"""Starts the daemon, announces that it is ready, and stops it at a signal."""

import gc
import logging
import os
import re
import signal
import sqlite3
from contextlib import AbstractAsyncContextManager, closing
from functools import partial
from pathlib import Path
from typing import Final

import trio

from paddock_agent import runtime
from paddock_agent.control.handlers import Handlers
from paddock_agent.daemon import systemd
from paddock_agent.daemon.faces import open_faces
from paddock_agent.daemon.logs import JsonLog
from paddock_agent.daemon.options import Options, is_in_root_filesystem, outlasts_reboot
from paddock_agent.daemon.runtime_dir import RuntimeDir, Sockets
from paddock_protocol import __version__, limits, shapes
from paddock_protocol.baseline import Baseline
from paddock_protocol.errors import ControlError
from paddock_protocol.status import Setup
from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.environment.environment import Environment, open_environment
from paddock_supervisor.environment.services import FindViolation, SecretSource, Services
from paddock_supervisor.observe import tracing
from paddock_supervisor.observe.events import TrailOptions
from paddock_supervisor.packages.installer import Installer
from paddock_supervisor.packages.store import PackageStore
from paddock_supervisor.process import (
    CannotStart,
    Homes,
    Launcher,
    Users,
    leave_process_one,
    report_ready_to_init,
)
from paddock_supervisor.process.file_limits import OwnPaths
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.migration import Migration, as_it_ran
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.store import Contents, Store, holds_a_fork, open_state

__all__ = ["CannotServe", "make_services", "run"]


_log: Final = logging.getLogger("paddock")


def run(options: Options) -> None:
    """Serve until a signal stops it. Raises `CannotServe` if it cannot start."""
    has_own_init = leave_process_one(str(options.runtime_dir / runtime.ENDPOINTS))
    redactor = Redactor()
    with closing(JsonLog(redactor)) as log:
        log.install()
        try:
            _run(options, redactor, has_own_init)
        except (CannotStart, ControlError, OSError, sqlite3.Error) as error:
            raise CannotServe(f"cannot start: {error}") from None


def make_services(options: Options, redactor: Redactor) -> Services:
    shapes.validate_environment_id(options.environment)
    homes = Homes(options.server_homes, options.server_uids, options.home_template)
    socket_groups = options.harness_group, options.operator_group
    users = Users(options.server_user, options.agent_user, homes, socket_groups)
    try:
        users.require_server_user()
    except CannotStart as error:
        _log.warning("%s", error)
    baseline, find_violation = _load_baseline(options)
    files, own_paths = baseline.confinement.files, _own_paths(options)
    launcher = Launcher(
        users,
        options.workdir,
        options.pass_env,
        baseline_files=files,
        own_paths=own_paths,
    )
    return Services(
        launcher,
        Installer(launcher, PackageStore(options.server_packages), options.min_release_age),
        redactor,
        options.connect_timeout,
        options.oauth_redirect_uri,
        options.oauth_client_metadata_url,
        "agent" if users.agent else "server",
        baseline=baseline,
        find_violation=find_violation,
        secret_files=_secret_files(options, users),
        trail_options=TrailOptions(options.audit_size * limits.MIB, options.audit_log),
        listing_files=ListingFiles(
            options.state_dir / "remembered", options.workdir, options.mirror
        ),
    )


def _own_paths(options: Options) -> OwnPaths:
    closed = (
        *(options.runtime_dir, options.state_dir, options.server_homes),
        *(options.control_token_file, options.secrets_dir, options.audit_log),
    )
    # Each change replaces the mirror, so its folder is protected where that is not itself listed.
    mirror = (options.mirror.parent, options.mirror) if options.mirror else ()
    read_only = (*mirror, options.server_packages, options.baseline)
    return OwnPaths(*(tuple(map(str, filter(None, paths))) for paths in (closed, read_only)))


def _run(options: Options, redactor: Redactor, has_own_init: bool) -> None:
    services = make_services(options, redactor)
    token = _control_token(options)
    with closing(RuntimeDir(options)) as directory:
        mirror = Mirror(options.mirror)
        migrate = partial(
            as_it_ran, workdir=options.workdir, users_apart=services.launcher.users.are_separate
        )
        store, contents = _open_state(options, mirror, token, migrate)
        with closing(store):
            sockets = directory.listen()
            directory.prepare(contents.identity)
            if not has_own_init:
                directory.start_cleaner()
            opening = open_environment(services, store, mirror, contents)
            trio.run(_serve, options, directory, sockets, opening, has_own_init)
    tracing.export_the_rest()


def _open_state(
    options: Options, mirror: Mirror, token: str | None, migrate: Migration
) -> tuple[Store, Contents]:
    def open_at(directory: Path) -> tuple[Store, Contents]:
        return open_state(directory, mirror, options.environment, token, migrate)

    if not options.is_personal:
        return open_at(options.state_dir)
    from paddock_agent.daemon.personal_state import open_taking_over

    return open_taking_over(options.state_dir, options.runtime_dir / "state", open_at)


async def _serve(
    options: Options,
    directory: RuntimeDir,
    sockets: Sockets,
    opening: AbstractAsyncContextManager[Environment],
    has_own_init: bool,
) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with opening as environment:
            environment.on_fork = directory.update
            environment.state_outlasts_reboot = outlasts_reboot(options.state_dir)
            handlers = Handlers(environment, options.runtime_dir, directory.urls, _setup(options))
            async with open_faces(handlers, options, sockets):
                if has_own_init:
                    report_ready_to_init()
                directory.mark_ready()
                systemd.notify("READY=1")
                _log_start(options, directory, environment)
                # What was loaded so far stays, so the collector need not walk it again.
                gc.freeze()
                while await anext(signals) == signal.SIGHUP and options.audit_log:
                    environment.audit.reopen_log()
                systemd.notify("STOPPING=1")
                directory.withdraw()
    _log.info("stopped")


def _log_start(options: Options, directory: RuntimeDir, environment: Environment) -> None:
    places = ", ".join([str(options.runtime_dir), *directory.urls.values()])
    environment_id = environment.identity.environment_id
    _log.info("Paddock %s serves Environment %s at %s", __version__, environment_id, places)
    _log.info("the mirror is %s", options.mirror or "off")
    lasts = "outlast" if outlasts_reboot(options.state_dir) else "do not outlast"
    _log.info("keys are kept in %s, where they %s a reboot", options.state_dir, lasts)


def _setup(options: Options) -> Setup:
    return Setup(
        uid=os.geteuid(),
        state_dir=str(options.state_dir),
        state_in_root_filesystem=is_in_root_filesystem(options.state_dir),
        state_outlasts_reboot=outlasts_reboot(options.state_dir),
        personal=options.is_personal,
        secrets_dir=str(options.secrets_dir or "") or None,
        control_token_file=str(options.control_token_file or "") or None,
        workdir=options.workdir,
        search_path=os.environ.get("PATH", os.defpath),
    )


def _load_baseline(options: Options) -> tuple[Baseline, FindViolation]:
    if options.baseline is None:
        return Baseline(), lambda record: None
    from paddock_supervisor.environment.baseline import find_violation, read_baseline

    baseline = read_baseline(options.baseline)
    return baseline, partial(find_violation, baseline, options.workdir)


def _secret_files(options: Options, users: Users) -> SecretSource | None:
    if options.secrets_dir is None:
        return None
    from paddock_agent.daemon.secret_files import SecretFiles

    agent_user = users.agent.name if users.agent else None
    return SecretFiles(options.secrets_dir, agent_user, options.harness_group)


def _control_token(options: Options) -> str | None:
    """A fork has its own token in its database, so its parent's file may have been removed."""
    if not options.control_token_file:
        return None
    try:
        return _read_token(options.control_token_file)
    except FileNotFoundError:
        if holds_a_fork(options.state_dir):
            return None
        raise


def _read_token(path: Path) -> str:
    token = path.read_text("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[\x21-\x7e]+", token):
        raise CannotServe(
            f"cannot use the token in {path}: it must be one word of ASCII characters"
        )
    return token
