"""Starts the commands of servers, and cleans up after a keeper that is killed."""

import contextlib
import functools
import os
import resource
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import trio

from paddock_protocol.confinement import FileLimits
from paddock_protocol.remedies import Remedy
from paddock_supervisor.state.records import ServerRecord

from . import file_limits
from .account import Account, Users
from .failure import CannotStart
from .folders import FolderFinder
from .git_redirects import GitRedirects
from .keeper import NO_MOUNTS, NO_NETWORK_LIMIT, LaunchError, kernel, tree
from .limits import SizeLimits, require_visible
from .network import Network, NetworkAccess
from .server import ServerProcess
from .variables import files_named_by, variables_for

# Once a user's pipes add up to 64 MiB, Linux gives all of that user's new pipes two pages.
_LARGE_PIPE_BYTES = 1 << 20
_SERVERS_WITH_LARGE_PIPES = 8

_POLL_SECONDS = 0.05


class Launcher:
    """Starts servers. Creating it makes the daemon non-dumpable and raises its descriptor limit."""

    def __init__(
        self,
        users: Users,
        workdir: str,
        passed: Sequence[str] = (),
        *,
        baseline_files: FileLimits | None = None,
        own_paths: file_limits.OwnPaths | None = None,
    ) -> None:
        """`passed` has the names or patterns of the daemon's variables that every server gets.

        `baseline_files` is enforced on top of each server's own file limit.
        """
        self._baseline_files = baseline_files
        self._own_paths = own_paths or file_limits.OwnPaths()
        self.users = users
        self._workdir = os.path.abspath(workdir)
        self.folders = FolderFinder(users, workdir)
        self._passed = passed
        self._keepers: set[tree.Process] = set()
        self._unenforceable: dict[str, str] | None = None
        # Why this machine gives no mount namespace, once a trial has shown that.
        self.no_mounts: str | None = None

        # Record them now, since an earlier release's folder may be removed before the next start.
        with contextlib.suppress(OSError, CannotStart):
            users.homes.record_used_uids()
        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
        self._open_files = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Watch the keepers until cancelled. This must outlast every `running` block."""
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        try:
            async with trio.open_nursery() as self._watchers:
                self._size_limits = SizeLimits(self._watchers)
                self._git_redirects = GitRedirects(self._watchers)
                task_status.started()
                await trio.sleep_forever()
        finally:
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 0)

    @contextlib.asynccontextmanager
    async def running(
        self,
        record: ServerRecord,
        report: Callable[[str, str], None],
        network: Network | None = None,
        readable: Sequence[str] = (),
    ) -> AsyncIterator[ServerProcess]:
        """Run a server's command. Leaving the block, in whatever way, ends all that it started.

        `report` takes the type and the message of an event. No file limit closes `readable`.
        """
        self.users.require_server_user()
        assert record.spec.command
        account, limits = self.users.account_of(record), record.confinement
        if (limits.network or limits.broker) and not network:
            raise CannotStart("it has a network limit or a broker, and was given no proxy")
        argv = [record.spec.command, *record.arguments()]
        variables = variables_for(account, argv, record.variables(), self._passed)
        options = _working_directory(record, account, self._workdir)
        async with contextlib.AsyncExitStack() as held:
            if account.has_own_home:
                options["own_home"] = held.enter_context(self.users.homes.occupy(account.home))
            access = None
            if network:
                own_uid = account.uid if account.run_as == "private" else None
                access = await held.enter_async_context(network.open(variables, own_uid))
                variables, options["listeners"] = dict(access.variables), access.listen_on
            layers = [limits.files] if limits.files else []
            if (baseline_files := self._baseline_files) and baseline_files not in layers:
                layers.append(baseline_files)
            if layers:
                options["file_limits"] = {
                    **file_limits.keeper_options(layers, account, self.users, self._own_paths),
                    "memory_mib": limits.memory_mib,
                    "workspace": self._workdir,
                    "under_baseline": bool(baseline_files and baseline_files.opens_project),
                    "project": os.path.join(self._workdir, record.settings.cwd or ""),
                    "provided": [
                        *readable,
                        *files_named_by(variables),
                        *(access.readable if access else ()),
                    ],
                }

            async def start() -> ServerProcess:
                if layers:
                    file_limits.require_enforceable(layers, self.no_mounts, record.spec.name)
                    options["file_limits"]["has_mounts"] = not self.no_mounts
                started = self._start(account, argv, variables, options, access, report)
                try:
                    return await held.enter_async_context(started)
                except LaunchError as error:
                    # A process cannot leave a namespace that turns out to be of no use. Only a
                    # trial is believed, so that a passing failure does not weaken the limit.
                    if error.code == NO_MOUNTS:
                        await self.cannot_enforce()
                        if self.no_mounts:
                            return await start()
                    raise

            try:
                server = await start()
            except LaunchError as error:
                action, *values = error.remedy or ("",)
                remedy = Remedy(action, record.spec.name, tuple(values)) if action else None
                raise CannotStart(error.cause, remedy) from None
            if limits.memory_mib or limits.processes:
                require_visible(server, limits, record.spec.name)
                self._watchers.start_soon(self._size_limits.enforce, server, limits, report)
            yield server

    async def cannot_enforce(self) -> dict[str, str]:
        """The parts of a confinement that this machine cannot enforce, each with the cause."""
        if self._unenforceable is None:
            from .keeper import landlock

            causes = {}
            if missing := landlock.why_unavailable():
                causes["files"] = f"a file limit needs {missing}"
            try:
                if cause := await self._try(NO_NETWORK_LIMIT, listeners=[]):
                    causes["network"] = cause
                if not missing:
                    self.no_mounts = await self._try(NO_MOUNTS, file_limits=file_limits.TRIAL)
            except (CannotStart, LaunchError):
                # No process could be started at all. That may pass, so nothing is cached.
                return causes
            self._unenforceable = causes
        return self._unenforceable

    def gaps(self) -> dict[str, str]:
        """What limits leave open on this machine. Call `cannot_enforce` first."""
        return file_limits.gaps(self.no_mounts)

    async def _try(self, code: str, **options: object) -> str | None:
        """Start a process as the servers' user. Returns the cause of the error `code`, if any."""
        try:
            async with self._start(
                self.users.shared, ["/bin/sh"], {"PATH": ""}, {"cwd": "/", **options}
            ):
                return None
        except LaunchError as error:
            if error.code != code:
                raise
            return error.cause

    @contextlib.asynccontextmanager
    async def _start(
        self,
        account: Account,
        argv: Sequence[str],
        variables: Mapping[str, str],
        options: Mapping[str, Any],
        access: NetworkAccess | None = None,
        report: Callable[[str, str], None] | None = None,
    ) -> AsyncIterator[ServerProcess]:
        """`options` are further arguments for keeper/launch.py."""
        arguments = {
            **options,
            "argv": list(map(os.fsencode, argv)),
            "env": {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            "user": account.name,
            "ids": account.ids and tuple(account.ids),
            "open_files": self._open_files,
            # These files are the agent's own, so they need not be writable by a group.
            "umask": 0o022 if account.run_as == "agent" else 0,
        }
        large_pipes = len(self._keepers) < _SERVERS_WITH_LARGE_PIPES
        with contextlib.ExitStack() as descriptors:
            try:
                server = ServerProcess(descriptors, _LARGE_PIPE_BYTES if large_pipes else None)
            except OSError as error:
                raise CannotStart(f"cannot start a process: {error.strerror}") from None
            self._keepers.add(server.keeper)
            self._watchers.start_soon(self._watch, server)
            try:
                if inodes := await server.launch(arguments, access):
                    uids = [each.uid for each in (account, self.users.agent) if each and each.ids]
                    server.bound_paths = file_limits.BoundPaths(inodes, uids)
                    if report:
                        watch = self._git_redirects.watching(server, inodes, uids, report)
                        descriptors.enter_context(watch)
                yield server
            finally:
                await server.stop()

    @contextlib.asynccontextmanager
    async def running_helper(
        self,
        account: Account,
        argv: Sequence[str],
        variables: Mapping[str, str],
        cwd: str,
        readable: Sequence[str] | None,
    ) -> AsyncIterator[ServerProcess]:
        """Run a command that is no server's. See `run_helper` in helpers.py."""
        options: dict[str, Any] = {"cwd": cwd}
        async with contextlib.AsyncExitStack() as held:
            if account.has_own_home:
                home = self.users.homes.occupy(account.home, from_template=not account.is_installer)
                options["own_home"] = held.enter_context(home)
            if readable is not None:
                await self.cannot_enforce()
                options["file_limits"] = {
                    "limits": [{"read": [], "write": [], "hide": []}],
                    "has_mounts": not self.no_mounts,
                    "project": "/",
                    "home": account.home,
                    "workspace": self._workdir,
                    "provided": [*readable, *files_named_by(variables)],
                }
            started = self._start(account, argv, variables, options)
            try:
                helper = await held.enter_async_context(started)
            except LaunchError as error:
                raise CannotStart(error.cause) from None
            yield helper

    def folder_of(self, record: ServerRecord, account: Account) -> str:
        """The folder that a server's process starts in."""
        return str(_working_directory(record, account, self._workdir)["cwd"])

    async def _watch(self, server: ServerProcess) -> None:
        await server.watch(functools.partial(self._kill_orphans, server.keeper))
        self._keepers.discard(server.keeper)

    async def _kill_orphans(self, dead_keeper: tree.Process) -> None:
        """Kill one generation at a time, since the daemon then adopts each one's children."""
        last_death = trio.current_time()
        while True:
            killed = []
            for pid in self._orphans(dead_keeper):
                tree.kill_own_child(pid)
                killed.append(pid)
            if not killed:
                return
            for pid in killed:
                if os.waitpid(pid, os.WNOHANG)[0]:
                    last_death = trio.current_time()
            stalled = trio.current_time() - last_death > _POLL_SECONDS
            await trio.sleep(_POLL_SECONDS if stalled else 0)

    def _orphans(self, dead_keeper: tree.Process) -> Iterator[int]:
        """The children that we adopted from a dead keeper, as opposed to those that we started.

        They are younger than that keeper, and outside our session. The newest is yielded first and
        at once, since it may be about to fork and exit.
        """
        keepers = {keeper.pid for keeper in self._keepers - {dead_keeper}}
        for pid in reversed(tree.child_pids(os.getpid())):
            for child in () if pid in keepers else tree.find([pid]):
                if child.started >= dead_keeper.started and child.session != os.getsid(0):
                    yield pid


def _working_directory(record: ServerRecord, account: Account, workdir: str) -> dict[str, Any]:
    """The launch options that say where to start, and which arguments may be relative paths.

    npx, Python, uv and git all take code or settings from the working directory, so a server with
    a key does not start where the agent writes.
    """
    if record.starts_in_root:
        return {"cwd": "/"}
    if record.settings.cwd or account.run_as != "private":
        return {"cwd": os.path.join(workdir, record.settings.cwd or "").rstrip("/") or "/"}
    words = _relative_paths(record.spec.command or "", record.spec.args or ())
    return {"cwd": account.home, "relative": {word: os.path.join(workdir, word) for word in words}}


def _relative_paths(command: str, args: Sequence[str]) -> Iterator[str]:
    words = [command] if "/" in command else []
    for before, word in pairwise((command, *args)):
        # After -m comes a module's name. A folder of that name in the workspace is not meant.
        if before != "-m":
            words.append(word.partition("=")[2] if word.startswith("-") else word)
    return (word for word in words if word and not os.path.isabs(word))
