"""One server at one revision: its filters, its links, and the tasks that a fence ends.

A change never alters a revision. The server gets a new one and the old one is fenced, so all that
was built from the old definition goes together.
"""

import dataclasses
from functools import partial

import trio

from paddock_protocol.errors import Refusal, Unavailable
from paddock_supervisor.base.tasks import Job, TaskGroup
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline import filters
from paddock_supervisor.pipeline.calls import CallTable
from paddock_supervisor.pipeline.chain import Chain
from paddock_supervisor.pipeline.listings import Listings
from paddock_supervisor.pipeline.parking import Parking
from paddock_supervisor.pipeline.quota import Quota
from paddock_supervisor.process.folders import FolderFinder
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.listing_store import ListingStore
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.transports.choice import Transports
from paddock_supervisor.transports.traits import traits_of
from paddock_supervisor.upstream.context import ServerContext, WhyUnavailable
from paddock_supervisor.upstream.links import Links, Owner
from paddock_supervisor.upstream.projects import ProjectTable, names_folder
from paddock_supervisor.upstream.states import StateMachine


class Revision:
    """The owner must start `run`. `gone` is set once no process of it or a predecessor is left."""

    def __init__(
        self,
        stored: StoredServer,
        *,
        monitor: Monitor,
        quota: Quota,
        transports: Transports,
        connect_timeout: float,
        why_unavailable: WhyUnavailable,
        predecessor_gone: trio.Event | None,
        listing_files: ListingFiles,
        folders: FolderFinder,
    ) -> None:
        self.record = record = stored.record
        self.traits = traits_of(record.spec)
        self._stored = stored
        self._monitor = monitor
        self.predecessor_gone = predecessor_gone
        self.budget = quota.budget
        self.gone = trio.Event()
        self._why_server_unavailable = why_unavailable
        self._fence_cause: Refusal | None = None
        self._tasks = TaskGroup(record.spec.name)
        self._keeping_up = trio.CancelScope()
        self.listing_store = ListingStore(listing_files, stored)
        self.listings = Listings(stored, monitor)
        self.calls = CallTable(monitor, self.spawn, self._why_unavailable)
        in_order = filters.filters_for(stored, monitor, self.listings, self.calls)
        self.chain = Chain(record.spec.name, in_order, self.spawn)
        self.parking = Parking(quota, self.spawn)

        def new_links(folder: str | None) -> Links:
            in_folder = dataclasses.replace(
                context,
                folder=folder,
                new_transport=lambda: transports.new(stored.record.in_folder(folder)),
                names_folder=partial(names_folder, record, folders),
            )
            return Links(in_folder, self.spawn, predecessor_gone)

        context = ServerContext(
            name=record.spec.name,
            settings=record.settings,
            traits=self.traits,
            connect_timeout=connect_timeout,
            monitor=monitor,
            # A rotation changes the stored material, and raises no revision.
            new_transport=lambda: transports.new(stored.record),
            why_unavailable=self._why_unavailable,
            screen=self.chain.screen,
            listing_store=self.listing_store,
        )
        self.projects = ProjectTable(stored.under_baseline(record), folders, new_links, self.spawn)
        self.links = self.projects.default_links
        if record.settings.keep_running and self.traits.runs_process:
            self.spawn(self._keep_running)

    async def run(self) -> None:
        try:
            await self._tasks.run()
            if self.predecessor_gone is not None:
                await self.predecessor_gone.wait()
        finally:
            self.links.clear()
            self.gone.set()

    def spawn(self, job: Job) -> None:
        """Run a task that ends by itself once the revision is fenced."""
        if self._fence_cause:
            raise self._fence_cause.copy()
        self._tasks.start_soon(job)

    def release(self, session: Owner) -> None:
        """End what was kept for a session that has closed."""
        self.parking.abandon(session)
        self.chain.abandon(session)

    def rotate(self, *, reconnect: bool) -> None:
        """Start using newly stored credentials.

        Headers and brokered values are read for each request, so those need no `reconnect`.
        """
        self.record = record = self._stored.record
        self._monitor.clear_failure()
        self.listing_store.forget()
        if reconnect:
            cause = f"server {record.spec.name} was restarted with new credentials"
            self.links.replace(Unavailable(cause))

    def fence(self, cause: Refusal, *, graceful: bool = True) -> list[StateMachine]:
        """End the revision. From this moment, it sends no request."""
        self._fence_cause = self._fence_cause or cause
        self._tasks.close()
        self._keeping_up.cancel()
        self.projects.close()
        self.listing_store.close()
        self.parking.abandon()
        self.chain.abandon()
        self.calls.close()
        return self.links.interrupt(cause, graceful=graceful)

    async def _keep_running(self) -> None:
        with self._keeping_up:
            await self.links.keep_running()

    def _why_unavailable(self, *, even_if_disabled: bool = False) -> Refusal | None:
        return self._fence_cause or self._why_server_unavailable(even_if_disabled=even_if_disabled)
