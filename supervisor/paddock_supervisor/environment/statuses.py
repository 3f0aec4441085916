"""Describes servers and their processes for an operator."""

from collections.abc import Iterable, Mapping

import trio

from paddock_protocol.remedies import explain
from paddock_protocol.stand_ins import why_not_brokerable
from paddock_protocol.status import ProjectProcess, ServerStatus
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.pipeline.filters.rules import Rules
from paddock_supervisor.process import ServerProcess
from paddock_supervisor.upstream.states import State


async def statuses_of(
    servers: Iterable[ManagedServer], *, usage: bool = True
) -> list[ServerStatus]:
    """One thread measures all their processes. That is most of the work, unless `usage` is off."""
    servers, measured = list(servers), {}
    connections = (each for server in servers for each in server.revision.links.connections)
    if usage and (processes := [each.process for each in connections if each.process]):
        measured = await trio.to_thread.run_sync(lambda: {each: each.usage() for each in processes})
    return [_describe(server, measured) for server in servers]


async def status_of(server: ManagedServer) -> ServerStatus:
    return (await statuses_of([server]))[0]


def _describe(
    server: ManagedServer, measured: Mapping[ServerProcess, tuple[int, float]]
) -> ServerStatus:
    """`measured` has the memory and CPU time of processes. Any that it lacks is not counted."""
    record, revision, metrics = server.record, server.revision, server.monitor.metrics
    connections = sorted(revision.links.connections, key=lambda each: each.state is not State.READY)
    folders = {each.process: each.folder for each in connections if each.process}
    usages = {each: measured[each] for each in folders if each in measured}
    projects = [
        ProjectProcess(
            folder, each.pid, memory, round(cpu, 2), revision.projects.sessions_in(folder)
        )
        for each, (memory, cpu) in usages.items()
        if (folder := folders[each])
    ]
    peer = connections[0].peer if connections else None
    failure, account = server.last_failure, server.account
    variables = record.material.env or {}
    unfit = {name: why for name in variables if (why := why_not_brokerable(name, variables[name]))}
    return ServerStatus(
        id=record.id,
        name=record.spec.name,
        transport=record.spec.transport,
        state=server.state,
        revision=record.revision,
        protocol_version=peer.version if peer else None,
        pid=next((each.pid for each in folders), None),
        memory_bytes=sum(memory for memory, _ in usages.values()) if usages else None,
        cpu_seconds=round(sum(cpu for _, cpu in usages.values()), 2) if usages else None,
        projects=sorted(projects, key=lambda each: each.project) or None,
        restarts=metrics.restarts,
        sessions=metrics.sessions,
        calls_in_flight=metrics.calls_in_flight,
        last_error=explain(failure.cause, failure.remedy, "api") if failure else None,
        last_error_cause=failure.cause if failure else None,
        last_error_remedy=failure.remedy if failure else None,
        missing=record.missing.flat() or None,
        run_as=account.run_as if account else record.run_as if record.tenancy else None,
        user=account.name if account else None,
        uid=account.uid if account else None,
        home=account.home if account else None,
        package=server.package.describe(),
        not_locked=server.package.why_not_locked(),
        installing=server.package.step,
        confinement=server.stored.confinement or None,
        not_brokerable=unfit or None,
        unenforceable_rules=revision.chain.find(Rules).unenforceable() or None,
    )
