"""Keeps the servers of an earlier release running as they did, where a default has changed."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import UNSET
from msgspec.structs import replace

from paddock_protocol.config import ConfiguredServer
from paddock_protocol.settings import Settings
from paddock_supervisor.state.records import ServerRecord

Migration: TypeAlias = Callable[[ServerRecord], ServerRecord]


def is_from_earlier_release(mirrored: ConfiguredServer) -> bool:
    """This release writes `install` for every command, in the mirror and in the export."""
    return mirrored.settings is None or mirrored.settings.install is UNSET


def as_it_ran(record: ServerRecord, workdir: str, users_apart: bool) -> ServerRecord:
    """A command goes on being run as it is written, and in the daemon's working directory."""
    if (tenancy := record.tenancy) is None:
        return record
    settings = replace(record.settings, install="launcher")
    if record.may_follow and not (users_apart and record.run_as == "private"):
        settings, tenancy = replace(settings, cwd=workdir), replace(tenancy, cwd_migrated=True)
    return replace(record, settings=settings, tenancy=tenancy)


def with_migrated_cwd(old: ServerRecord, given: Settings) -> Settings:
    """Keep the `cwd` that `as_it_ran` gave, if the settings are written for an earlier release."""
    is_kept = old.has_migrated_cwd and given.install is given.cwd is UNSET
    return replace(given, cwd=old.settings.cwd) if is_kept else given


def without_migrated_cwd(old: ServerRecord | None, new: ServerRecord) -> ServerRecord:
    """Drop the `cwd` that `as_it_ran` gave, once the server gets a key or a user of its own.

    Nobody chose it, and it would make a server with a key start where the agent writes.
    """
    if not (old and old.has_migrated_cwd and new.tenancy):
        return new
    tenancy = replace(new.tenancy, cwd_migrated=False)
    if new.settings.cwd != old.settings.cwd:
        return replace(new, tenancy=tenancy)
    if new.material_names or (new.run_as == "private" and old.run_as != "private"):
        return replace(new, settings=replace(new.settings, cwd=UNSET), tenancy=tenancy)
    return new
