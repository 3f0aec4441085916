"""A server that is a child process: one message a line, on its standard input and output."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

import trio

from paddock_protocol.errors import Refusal, Unavailable
from paddock_supervisor.base.budget import Budget, no_room
from paddock_supervisor.base.descriptors import DescriptorStream
from paddock_supervisor.base.lines import FLOOD_PAUSE_SECONDS, read_lines
from paddock_supervisor.observe.file_denials import FileDenials
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.packages.server_package import ServerPackage
from paddock_supervisor.process import CannotStart, Launcher, ServerProcess
from paddock_supervisor.process.network import Network
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.transports.base import Outgoing, Receiver
from paddock_supervisor.transports.stdin_queue import StdinQueue

_STDERR_CHUNK_BYTES: Final = 32 * 1024
_LAST_OUTPUT_SECONDS: Final = 0.25
_EXIT_SECONDS: Final = 1.0
_HALT_STEP_SECONDS: Final = 0.45


class StdioTransport:
    def __init__(
        self,
        record: ServerRecord,
        launcher: Launcher,
        budget: Budget,
        monitor: Monitor,
        package: ServerPackage,
        network: Network | None = None,
    ) -> None:
        self._record = record
        self._launcher = launcher
        self._package = package
        self._network = network
        self.budget = budget
        self._monitor = monitor
        self._stdin = StdinQueue(budget)
        self._halting = False
        self._stderr = monitor.log.stderr()
        self._output_ended = trio.Event()
        self.process: ServerProcess | None = None

    @property
    def takes_at_once(self) -> bool:
        return not self._stdin.congested

    def start_deadline(self, began: float, timeout: float) -> float:
        return self._package.start_deadline(began, timeout)

    def explain(self, failure: Refusal) -> Refusal:
        failure = type(failure)(failure.cause + self._stderr.tail(), failure.remedy)
        if explained := self._package.explain(failure):
            return explained
        failure = self._network.explain(failure) if self._network else failure
        files = self._record.confinement.files
        return FileDenials(self._record.spec.name, files).explain(failure) if files else failure

    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        spec = self._record.spec
        try:
            async with (
                self._package.to_start(self._record) as (record, readable),
                self._launcher.running(
                    record, self._report, self._network, readable
                ) as self.process,
            ):
                self._report("process.started", f"started process {self.process.pid}")
                await self._supervise(self.process, receiver, task_status.started)
        except CannotStart as error:
            raise Unavailable(
                f"cannot start server {spec.name}: {error.cause}", error.remedy
            ) from None
        finally:
            self.process = None
            self._stdin.close()

    async def wait_for_room(self) -> None:
        await self._stdin.wait_while_congested()

    def send(self, message: Outgoing) -> None:
        if not self._stdin.offer(message.data, message.request_id):
            raise no_room("a message to a server that is not reading")

    def abandon(self, request_id: int) -> bool:
        return self._stdin.remove(request_id)

    async def finish_handshake(self) -> None:
        """One pipe keeps the order, so the server is ready once the handshake has been sent."""

    def take_back(self, request_ids: Sequence[int]) -> Sequence[int]:
        return self._stdin.take_back(request_ids) if request_ids else ()

    def halt(self, *, at_once: bool) -> None:
        self._halting = True
        if at_once and self.process:
            self.process.kill()

    async def shut_down(self) -> None:
        process = self.process
        if not self._halting or process is None:
            await self._stdin.wait_until_written()
            return

        async def escalate() -> None:
            try:
                await trio.sleep(_HALT_STEP_SECONDS)
                process.terminate()
                await trio.sleep(_HALT_STEP_SECONDS)
            finally:
                process.kill()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(escalate)
            try:
                await self._stdin.wait_until_written()
            finally:
                await process.stop()
            nursery.cancel_scope.cancel()

    def _report(self, event_type: str, message: str) -> None:
        self._monitor.report(event_type, message, self._record)

    async def _supervise(
        self, process: ServerProcess, receiver: Receiver, started: Callable[[], None]
    ) -> None:
        # The pipes are read to the very end: a server blocked on one could not stop cleanly.
        reading = trio.CancelScope(shield=True)
        alive = trio.CancelScope()
        ending = "was stopped"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_output, process, receiver, reading, alive.cancel)
            try:
                how = await self._await_end(process, alive, started)
                ending = ending if self._halting else how
                with trio.move_on_after(_LAST_OUTPUT_SECONDS):
                    await self._output_ended.wait()
                name = self._record.spec.name
                receiver.close(self.explain(Unavailable(f"server {name} {ending}")))
            finally:
                with trio.CancelScope(shield=True):
                    await process.stop()
                reading.relative_deadline = _LAST_OUTPUT_SECONDS
                self._report("process.exited", f"process {process.pid} {ending}")

    async def _await_end(
        self, process: ServerProcess, alive: trio.CancelScope, started: Callable[[], None]
    ) -> str:
        async def write() -> None:
            await self._stdin.write_to(process.stdin)
            alive.cancel()

        # A descendant can hold the pipes open, and a live server can close them: watch for both.
        with alive:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write)
                started()
                await process.wait_for_exit()
                alive.cancel()
        with trio.move_on_after(_EXIT_SECONDS):
            return await process.wait_for_exit()
        return "closed its standard input or output"

    async def _read_output(
        self,
        process: ServerProcess,
        receiver: Receiver,
        scope: trio.CancelScope,
        stdout_ended: Callable[[], None],
    ) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read_stderr, process.stderr)
                await read_lines(DescriptorStream(process.stdout), self.budget, receiver)
                stdout_ended()
        self._output_ended.set()

    async def _read_stderr(self, stderr: trio.abc.ReceiveStream) -> None:
        try:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                while chunk := await stderr.receive_some(_STDERR_CHUNK_BYTES):
                    self._stderr.feed(bytes(chunk))
                    if len(chunk) == _STDERR_CHUNK_BYTES:
                        await trio.sleep(FLOOD_PAUSE_SECONDS)
        finally:
            self._stderr.finish()
