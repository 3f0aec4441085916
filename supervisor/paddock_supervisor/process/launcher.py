"""The one way in which the daemon starts a process."""

import contextlib
import functools
import os
import resource
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

import trio

from paddock_supervisor.state.records import ServerRecord

from .account import Account, Users
from .failure import CannotStart
from .keeper import kernel, tree
from .network import Network, Passage
from .place import place_of
from .server import ServerProcess
from .variables import files_named_by, variables_for

# Once a user's pipes add up to 64 MiB, Linux gives all of that user's new pipes two pages.
_LARGE_PIPE_BYTES = 1 << 20
_SERVERS_WITH_LARGE_PIPES = 8

_POLL_SECONDS = 0.05


class Launcher:
    """Making one also closes this process's memory to its user, and raises its descriptor limit."""

    def __init__(self, users: Users, workdir: str, passed: Sequence[str] = ()) -> None:
        """`passed` has the names or patterns of the daemon's variables that every server gets."""
        self.users = users
        self._workdir = os.path.abspath(workdir)
        self._passed = passed
        self._keepers: set[tree.Process] = set()
        self._unenforceable: dict[str, str] | None = None

        kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
        self._open_files = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Watch the keepers, and stand in for any that is killed. Must outlast each `running`."""
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        try:
            async with trio.open_nursery() as self._watchers:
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
    ) -> AsyncIterator[ServerProcess]:
        """Run a server's command. Leaving the block, in whatever way, ends all that it started.

        `report` takes the type and the message of an event.
        """
        if self.users.refusal:
            raise CannotStart(self.users.refusal)
        assert record.spec.command
        account, limits = self.users.account_of(record), record.confinement
        if (limits.network or limits.broker) and not network:
            raise CannotStart("it has a network limit or a broker, and was given no proxy")
        argv = [record.spec.command, *record.arguments()]
        variables = variables_for(account, argv, record.variables(), self._passed)
        order = place_of(record, account, self._workdir)
        async with contextlib.AsyncExitStack() as held:
            if account.has_own_home:
                order["own_home"] = held.enter_context(self.users.homes.occupied(account.home))
            passage = None
            if network:
                own_uid = account.uid if account.run_as == "private" else None
                passage = await held.enter_async_context(network.open(variables, own_uid))
                variables, order["listeners"] = dict(passage.variables), passage.order
            if limits.files:
                order["file_limits"] = {
                    "read": limits.files.read,
                    "write": limits.files.write,
                    "home": account.home,
                    "workspace": self._workdir,
                    "provided": [
                        *files_named_by(variables),
                        *(passage.readable if passage else ()),
                    ],
                }
            started = self._started(account, argv, variables, order, passage)
            server = await held.enter_async_context(started)
            if limits.memory_mib or limits.processes:
                from .limits import enforce

                self._watchers.start_soon(enforce, server, limits, report)
            yield server

    async def cannot_enforce(self) -> dict[str, str]:
        """Each part of a confinement that this machine lacks the means for, with the cause."""
        if self._unenforceable is None:
            from .keeper import landlock

            causes = {}
            if missing := landlock.obstacle():
                causes["files"] = f"a file limit needs {missing}"
            # Only a trial tells, and it must be made as the user that servers run as.
            trial = {"cwd": "/", "listeners": []}
            try:
                async with self._started(self.users.shared, ["/bin/sh"], {"PATH": ""}, trial):
                    pass
            except CannotStart as error:
                _, refused, missing = str(error).partition("network limit needs")
                if not refused:
                    # No process could be started at all, which may pass.
                    return causes
                causes["network"] = f"a network limit needs{missing.partition(';')[0]}"
            self._unenforceable = causes
        return self._unenforceable

    @contextlib.asynccontextmanager
    async def _started(
        self,
        account: Account,
        argv: Sequence[str],
        variables: Mapping[str, str],
        order: Mapping[str, Any],
        passage: Passage | None = None,
    ) -> AsyncIterator[ServerProcess]:
        """`order` has the arguments for keeper/launch.py that are not made from the others."""
        whole_order = {
            **order,
            "argv": list(map(os.fsencode, argv)),
            "env": {os.fsencode(name): os.fsencode(value) for name, value in variables.items()},
            "user": account.name,
            "ids": account.ids and tuple(account.ids),
            "open_files": self._open_files,
            # The agent needs no group to edit its own files, and would not open them to one.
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
                await server.launch(whole_order, passage)
                yield server
            finally:
                await server.stop()

    async def _watch(self, server: ServerProcess) -> None:
        await server.watch(functools.partial(self._kill_strays, server.keeper))
        self._keepers.discard(server.keeper)

    async def _kill_strays(self, dead_keeper: tree.Process) -> None:
        """Kill a generation at a time: the children of each become ours in turn."""
        last_death = trio.current_time()
        while True:
            killed = []
            for pid in self._strays(dead_keeper):
                tree.kill_own_child(pid)
                killed.append(pid)
            if not killed:
                return
            for pid in killed:
                if os.waitpid(pid, os.WNOHANG)[0]:
                    last_death = trio.current_time()
            stalled = trio.current_time() - last_death > _POLL_SECONDS
            await trio.sleep(_POLL_SECONDS if stalled else 0)

    def _strays(self, dead_keeper: tree.Process) -> Iterator[int]:
        """Our children that came from a keeper: none is older than it, or can join our session.

        The newest comes first and without delay, since it may be about to fork and exit.
        """
        keepers = {keeper.pid for keeper in self._keepers - {dead_keeper}}
        for pid in reversed(tree.child_pids(os.getpid())):
            for child in () if pid in keepers else tree.existing([pid]):
                if child.started >= dead_keeper.started and child.session != os.getsid(0):
                    yield pid
