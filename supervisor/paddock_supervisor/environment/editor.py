"""Every request that changes the configuration.

A method takes the write lock, works out each server's next record, and passes the edits to
`_submit`. That checks them against the other servers and the lifecycle lock, and commits them
together. A dry run takes the same path, and stops just before the commit.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Final

import trio
from msgspec.structs import asdict, replace

from paddock_protocol import limits, shapes
from paddock_protocol.config import (
    Applied,
    Configuration,
    ConfiguredServer,
    MergePatch,
    Preview,
    ServerConfig,
)
from paddock_protocol.confinement import Confinement, ConfinementAtRevision
from paddock_protocol.errors import ControlError
from paddock_protocol.packages import PackageLock
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import Rule, RuleSet, bad_rule
from paddock_protocol.servers import Definition, Material, Replacement
from paddock_protocol.settings import SettingsAtRevision
from paddock_protocol.validation import validate_configuration, validate_material
from paddock_supervisor.base.tasks import Job
from paddock_supervisor.environment.consequences import NamesFromFiles, predict_consequences
from paddock_supervisor.environment.lifecycle import LifecycleLock
from paddock_supervisor.environment.registry import Edit, Registry
from paddock_supervisor.environment.services import Services
from paddock_supervisor.state import changes, parts
from paddock_supervisor.state import material as materials
from paddock_supervisor.state.oauth import OAuthCredentials
from paddock_supervisor.state.patching import allow_brokered_hosts, apply_patch
from paddock_supervisor.state.records import ServerRecord

_BY_APPLYING: Final = "by applying a configuration"


class Editor:
    """In its methods, `server` is a server's name or id. `after_change` follows each request."""

    def __init__(self, registry: Registry, lock: LifecycleLock, services: Services) -> None:
        self._registry = registry
        self._lock = lock
        self._services = services
        self.after_change: Job | None = None
        self.from_files: NamesFromFiles | None = None

    async def patch(
        self, server: str, patch: MergePatch, *, dry_run: bool
    ) -> ServerConfig | Preview:
        async with self._editing(server) as old:
            new = await self._next_record(old, apply_patch(old, patch))
            edits = [Edit(old, new, *_event_of_patch(old, new))]
            await self._submit(edits, dry_run=dry_run)
        if dry_run:
            return Preview(await predict_consequences(edits, self._services, self.from_files))
        return new.config()

    async def add(self, configuration: Configuration, *, dry_run: bool) -> Applied:
        validate_configuration(configuration)
        async with self._writing():
            edits = []
            for index, entry in enumerate(configuration.servers):
                with shapes.within(f"servers[{index}]"):
                    new = await self._next_record(None, allow_brokered_hosts(entry, Confinement()))
                edits.append(Edit(None, new, "server.created", "added"))
            await self._submit(edits, dry_run=dry_run)
        return await self._summarize(edits, dry_run)

    async def apply(self, configuration: Configuration, *, dry_run: bool) -> Applied:
        validate_configuration(configuration)
        async with self._writing():
            unlisted = {record.spec.name: record for record in self._registry.records()}
            edits = []
            for index, entry in enumerate(configuration.servers):
                old = unlisted.pop(entry.name, None)
                with shapes.within(f"servers[{index}]"):
                    document = changes.fill_omitted(old, entry) if old else entry
                    new = await self._next_record(old, document)
                event = "server.updated" if old else "server.created"
                edits.append(Edit(old, new, event, _BY_APPLYING))
            deleted = [Edit(old, None, "server.deleted", _BY_APPLYING) for old in unlisted.values()]
            await self._submit(deleted + edits, dry_run=dry_run)
        return await self._summarize(edits + deleted, dry_run)

    async def create(self, definition: Definition) -> ServerRecord:
        async with self._writing():
            new = await self._next_record(None, _as_entry(definition))
            return await self._save(None, new, "server.created", "added")

    async def delete(self, server: str) -> None:
        async with self._editing(server) as old:
            gone = self._registry.get(old.id).revision.gone
            await self._submit([Edit(old, None, "server.deleted", "removed")])
        await gone.wait()

    async def replace_definition(self, server: str, given: Replacement) -> ServerRecord:
        async with self._editing(server) as old:
            document = changes.fill_omitted(old, _as_entry(given))
            new = await self._next_revision(old, document, given.revision)
            return await self._save(old, new, "server.updated", "the definition was replaced")

    async def replace_settings(self, server: str, given: SettingsAtRevision) -> ServerRecord:
        async with self._editing(server) as old:
            document = replace(old.document(), settings=changes.fill_settings(old, given))
            with shapes.relative_to("settings"):
                new = await self._next_revision(old, document, given.revision)
            return await self._save(old, new, "settings.updated", "the settings were replaced")

    async def replace_confinement(self, server: str, given: ConfinementAtRevision) -> ServerRecord:
        async with self._editing(server) as old:
            document = replace(old.document(), confinement=given)
            with shapes.relative_to("confinement"):
                new = await self._next_record(old, document)
                # Only a change of hosts alone keeps the revision, as it does in a patch.
                if new is old or new.revision != old.revision:
                    new = await self._next_revision(old, document, given.revision)
            old.require_revision(given.revision)
            return await self._save(old, new, "confinement.updated", "the limits were replaced")

    async def replace_rules(self, server: str, given: RuleSet) -> ServerRecord:
        async with self._editing(server) as old:
            new = await self._next_record(old, replace(old.document(), rules=given.rules))
            if given.version != (current := old.rules_version):
                cause = f"the rules are at version {current}, not {given.version}; read them again"
                raise ControlError("mcp_revision_conflict", cause, {"currentVersion": current})
            new = replace(new, rules_version=current + 1)
            message = f"the rules are at version {new.rules_version}"
            return await self._save(old, new, "rules.updated", message)

    async def rotate(self, server: str, given: Material) -> ServerRecord:
        async with self._editing(server) as old:
            validate_material(old.spec, given)
            # A server that cannot say which names it lacks takes any. That raises its revision.
            missing = given.names if old.may_lack_unnamed_secrets else old.missing
            material = materials.apply_rotation(old.material, old.spec, missing, given)
            new = await self._next_record(old, replace(old.document(), material=material))
            message = f"new values for {', '.join(given.names.flat())}"
            return await self._save(old, new, "credentials.rotated", message)

    async def draft_from_files(
        self, old: ServerRecord, material: Material, digests: dict[str, str]
    ) -> Edit:
        """Check what a server's secret files hold. The caller has the write lock, and commits."""
        new = await self._next_record(old, replace(old.document(), material=material))
        if digests != old.file_digests:
            new = replace(new, file_digests=digests)
        names = ", ".join(material.new_since(old.material).names.flat())
        event = "credentials.rotated" if names else ""
        edit = Edit(old, new, event, f"new values for {names}, from files")
        await self._submit([edit], dry_run=True)
        return edit

    async def remove_credentials(self, server: str) -> ServerRecord:
        async with self._editing(server) as old:
            new = old.without_credentials()
            return await self._save(old, new, "credentials.removed", "all credentials were removed")

    async def store_grant(
        self, server: str, revision: int, grant: OAuthCredentials
    ) -> ServerRecord:
        async with self._editing(server) as old:
            old.require_revision(revision)
            new = replace(old.next_revision(), oauth=grant)
            return await self._save(old, new, "authorization.completed", "a grant was stored")

    async def store_lock(self, server: str, revision: int, lock: PackageLock, message: str) -> None:
        async with self._editing(server) as old:
            old.require_revision(revision)
            new = replace(old.next_revision(), lock=lock, previous_lock=old.lock)
            await self._save(old, new, "package.upgraded", message)

    async def set_suspended(self, server: str, suspended: bool) -> None:
        word = "suspended" if suspended else "resumed"
        async with self._editing(server) as old:
            new = old if old.suspended == suspended else replace(old, suspended=suspended)
            await self._save(old, new, f"server.{word}", f"{word} on request")

    def report_move(self, old: ServerRecord | None, new: ServerRecord) -> None:
        message = self._services.launcher.users.describe_move(old, new)
        self._services.audit.record("server.moved", message, new)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        # Granting a lease takes the same lock, so no Run can begin during a change.
        async with self._registry.writing(self._lock.release_expired):
            yield
        if self.after_change:
            await self.after_change()

    @asynccontextmanager
    async def _editing(self, server: str) -> AsyncIterator[ServerRecord]:
        """Take the write lock, and yield the server's current record."""
        async with self._writing():
            yield self._registry.get(server).record

    async def _next_record(
        self, old: ServerRecord | None, document: ConfiguredServer
    ) -> ServerRecord:
        new = changes.next_record(old, document, self._services.run_as_without_material)
        self._require_baseline(old, new)
        await _compile_new_schemas(old, new)
        return new

    def _require_baseline(self, old: ServerRecord | None, new: ServerRecord) -> None:
        """A stored server that breaks the baseline never starts, but may be disabled or renamed."""
        find = self._services.find_violation
        if (violation := find(new)) is None:
            return
        target = attrgetter("command", "args", "url")
        if not (old and target(old.spec) == target(new.spec) and find(old) == violation):
            details = {"server": new.spec.name, "field": violation.field}
            cause = violation.describe(new.spec.name)
            raise ControlError("baseline_violation", cause, details, Remedy("see_baseline"))

    async def _next_revision(
        self, old: ServerRecord, document: ConfiguredServer, expected: int
    ) -> ServerRecord:
        """A PUT of a part that fences raises the revision even if it changes nothing."""
        new = await self._next_record(old, document)
        self._lock.leases.require_free()
        old.require_revision(expected)
        return new.next_revision() if new.revision == old.revision else new

    async def _save(
        self, old: ServerRecord | None, new: ServerRecord, event: str, message: str
    ) -> ServerRecord:
        await self._submit([Edit(old, new, event, message)])
        return new

    async def _submit(self, edits: Sequence[Edit], *, dry_run: bool = False) -> None:
        # A Run was promised its servers at their revisions.
        if any(not old or not new or old.revision != new.revision for old, new, *_ in edits):
            self._lock.leases.require_free()
        for record in (edit.new for edit in edits if edit.new):
            name = record.spec.name
            if (namesake := self._registry.find(name)) and namesake.record.id != record.id:
                raise ControlError("mcp_server_name_taken", f"a server named {name} exists already")
        added = sum((edit.old is None) - (edit.new is None) for edit in edits)
        if len(self._registry.servers) + added > limits.SERVERS:
            raise ControlError("limit_exceeded", f"at most {limits.SERVERS} servers are allowed")
        if dry_run:
            return
        await self._registry.commit([edit for edit in edits if edit.new is not edit.old])
        for old, new, *_ in edits:
            if old and new:
                self._report_side_effects(old, new)

    def _report_side_effects(self, old: ServerRecord, new: ServerRecord) -> None:
        audit = self._services.audit
        if old.tenancy and old.run_as != "private" and new.run_as == "private":
            self.report_move(old, new)
        if changes.dropped_secrets(old, new) and changes.has_new_destination(old.spec, new.spec):
            message = "the stored material was dropped, because its destination changed"
            audit.record("credentials.dropped", message, new)
        if old.oauth.grant and not new.oauth.grant and old.spec != new.spec:
            message = "the OAuth grant was dropped, because url, authentication or oauth changed"
            audit.record("credentials.dropped", message, new)

    async def _summarize(self, edits: Sequence[Edit], dry_run: bool) -> Applied:
        applied, ids = Applied([], [], [], []), {}
        for edit in edits:
            name = edit.record.spec.name
            if edit.new is None:
                applied.deleted.append(name)
            elif edit.old is None:
                applied.created.append(name)
            else:
                (applied.unchanged if edit.new is edit.old else applied.updated).append(name)
            if edit.new and (edit.old or not dry_run):
                ids[name] = edit.new.id
        predicted = None
        if dry_run:
            predicted = await predict_consequences(edits, self._services, self.from_files)
        return replace(applied, ids=ids, consequences=predicted)


def _as_entry(definition: Definition) -> ConfiguredServer:
    return ConfiguredServer(**asdict(shapes.narrow(definition, Definition)))


def _event_of_patch(old: ServerRecord, new: ServerRecord) -> tuple[str, str]:
    """A patch of a single part has the event of that part's own route."""
    paths = [each.part.path for each in parts.differences(old, new)]
    fields = {path.partition(".")[0] for path in paths}
    message = f"changed: {', '.join(paths)}"
    if len(fields) == 1 and fields <= {"settings", "rules", "confinement"}:
        return f"{fields.pop()}.updated", message
    if fields - {"materialNames"} == {"material"} and new.revision == old.revision:
        return "credentials.rotated", message
    return "server.updated", message


async def _compile_new_schemas(old: ServerRecord | None, new: ServerRecord) -> None:
    """A stored rule that the engine no longer accepts denies its tools, but blocks no change."""
    stored = parts.encoded_rules(old) if old else []
    for index, (rule, encoded) in enumerate(zip(new.rules, parts.encoded_rules(new), strict=True)):
        if rule.arguments is not None and encoded not in stored:
            check_schema(index, rule)
            await trio.lowlevel.checkpoint()


def check_schema(index: int, rule: Rule) -> None:
    """Refuse a rule whose `arguments` the schema engine could not enforce."""
    if rule.arguments is not None:
        # Only a daemon that has such a rule pays for importing the engine.
        from paddock_supervisor.pipeline.rules.arguments import compile_schema

        try:
            compile_schema(rule.arguments)
        except ValueError as error:
            raise bad_rule(index, "arguments", str(error)) from None
