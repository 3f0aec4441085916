"""Turns a locked server's record into one whose command is the installed program itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.remedies import Remedy
from paddock_supervisor.packages.manager import search_path
from paddock_supervisor.packages.store import Installed
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.keeper.program import files_of
from paddock_supervisor.state.records import ServerRecord


class Command(NamedTuple):
    """`record` is only for starting a process, and is never stored. It needs to read `readable`."""

    record: ServerRecord
    readable: tuple[str, ...] = ()


def run_directly(
    record: ServerRecord, request: PackageRequest, entry: Path, installed: Installed
) -> Command:
    if (program := request.program or installed.program) is None:
        cause = f"{request.name} has no program of that name, and the command names no other"
        raise CannotStart(cause, Remedy("edit_server", record.spec.name, ("arguments",)))
    args = [(record.spec.args or [])[index] for index in request.argument_indexes]
    folders = {
        name: str(entry / place)
        for name, place in installed.folders.items()
        if name not in record.variables()
    }
    # Both launchers put the package's programs first on the PATH.
    path = f"{entry / installed.bin}:{search_path(record)}"
    record = with_variables(record, folders | {"PATH": path})
    command = entry / installed.bin / program
    spec = replace(record.spec, command=str(command) if command.exists() else program, args=args)
    python = files_of([installed.python], "", []) if installed.python else []
    return Command(replace(record, spec=spec), (str(entry), *python))


def with_variables(record: ServerRecord, variables: Mapping[str, str]) -> ServerRecord:
    """These replace the server's own variables of the same names, secret or not."""
    secret = {k: v for k, v in (record.material.env or {}).items() if k not in variables}
    return replace(
        record,
        settings=replace(record.settings, env={**(record.settings.env or {}), **variables}),
        material=replace(record.material, env=secret),
    )
