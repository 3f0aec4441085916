"""Waits for bytes on many HTTP connections, each of which is read once for every request.

Trio registers a socket anew for each wait, and only a cancel scope can end such a wait early. That
would be a tenth of the cost of a call. Here the sockets stay registered with an epoll object, and
trio waits for that object alone. A socket is taken out only while its bytes are left unread.
"""

import os
import select
import time
from collections.abc import Callable

import trio


class Arrivals:
    """Serves any number of `Incoming` streams, as long as a task is running `run`."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._streams: dict[int, Incoming] = {}

    def watch(self, descriptor: int, stream: "Incoming") -> None:
        if descriptor not in self._streams:
            self._epoll.register(descriptor, select.EPOLLIN)
            self._streams[descriptor] = stream

    def forget(self, descriptor: int) -> None:
        if self._streams.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._epoll)
            ready, now = self._epoll.poll(0), time.perf_counter()
            for descriptor, _ in ready:
                if (stream := self._streams[descriptor]).is_readable:
                    self.forget(descriptor)
                else:
                    stream.note_arrival(now)
            # The tasks that were woken get their turn to read, before anything counts as unread.
            await trio.lowlevel.checkpoint()


class Incoming(trio.abc.ReceiveStream):
    """The receiving side of a socket, for one task at a time. Close it before the socket."""

    def __init__(self, stream: trio.SocketStream, arrivals: Arrivals) -> None:
        self._descriptor = stream.socket.fileno()
        self._arrivals = arrivals
        self._waiting: trio.lowlevel.Task | None = None
        self._on_arrival: Callable[[float], bool] | None = None
        self._failure: Exception | None = None
        self.is_readable = False

    async def wait(self, on_arrival: Callable[[float], bool] | None = None) -> None:
        """Wait until bytes have arrived, the peer has closed, or `wake` is called.

        `on_arrival` is called first for each arrival, in the task of `Arrivals`, with the time by
        `time.perf_counter`. If it returns True, it has dealt with the bytes, and the wait goes on.
        What it raises is raised here.
        """
        if not self.is_readable:
            assert self._waiting is None
            self._arrivals.watch(self._descriptor, self)
            self._waiting, self._on_arrival = trio.lowlevel.current_task(), on_arrival
            try:
                await trio.lowlevel.wait_task_rescheduled(self._abort)
            finally:
                self._on_arrival = None
            if self._failure:
                raise self._failure

    def note_arrival(self, now: float) -> None:
        self.is_readable = True
        try:
            if self._waiting and self._on_arrival and self._on_arrival(now):
                return
        except Exception as error:
            self._failure = error
        self.wake()

    def wake(self) -> None:
        if task := self._waiting:
            self._waiting = None
            trio.lowlevel.reschedule(task)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        assert max_bytes is not None
        while True:
            while not self.is_readable:
                await self.wait()
            try:
                return self.receive_at_once(max_bytes)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error

    def receive_at_once(self, max_bytes: int) -> bytes:
        self.is_readable = False
        return os.read(self._descriptor, max_bytes)

    def close(self) -> None:
        self._arrivals.forget(self._descriptor)

    async def aclose(self) -> None:
        self.close()

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._waiting = None
        return trio.lowlevel.Abort.SUCCEEDED
