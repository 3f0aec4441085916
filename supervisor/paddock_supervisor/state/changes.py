"""How a server's record becomes its next one. Nothing here does I/O.

Every change takes two steps. First the request is made into one whole document: `fill_omitted` does
that for a PUT or an applied entry, and `patching.apply_patch` for a merge patch. Then `next_record`
checks that document, and makes a record of it.
"""

from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from paddock_protocol import shapes
from paddock_protocol.config import ConfiguredServer
from paddock_protocol.confinement import Confinement
from paddock_protocol.engines import engine_of
from paddock_protocol.servers import Material, MaterialNames, RunAs, ServerSpec
from paddock_protocol.settings import Settings
from paddock_protocol.stand_ins import validate_broker
from paddock_protocol.validation import origin, validate_entry, validate_material, validate_spec
from paddock_supervisor.state import material as materials
from paddock_supervisor.state import migration, parts
from paddock_supervisor.state.oauth import OAuthCredentials
from paddock_supervisor.state.package_locks import lock_in_force, validate_lock
from paddock_supervisor.state.records import ServerRecord


def carry_over(old: ServerRecord, spec: ServerSpec) -> ConfiguredServer:
    """The document of `old`, without the parts that do not carry over to the definition `spec`."""
    validate_spec(spec)
    kept = old.document()
    if has_new_destination(old.spec, spec):
        # A secret reaches a new destination only if it is given again. Until then it is missing.
        kept = replace(kept, material=Material())
    if spec.authentication != old.spec.authentication and kept.material_names:
        kept = replace(kept, material_names=replace(kept.material_names, headers=()))
    return kept if spec.transport == "stdio" else replace(kept, confinement=None)


def fill_omitted(old: ServerRecord, entry: ConfiguredServer) -> ConfiguredServer:
    """The entry, with the parts that it leaves out taken from `old`."""
    kept = carry_over(old, entry)
    if entry.material is not None:
        validate_material(entry, entry.material)
        kept = replace(kept, material_names=None)
    if entry.settings is not None:
        entry = replace(entry, settings=fill_settings(old, entry.settings))
    given = {name: value for name, value in asdict(entry).items() if value is not None}
    return replace(kept, **given | asdict(shapes.narrow(entry, ServerSpec)))


def fill_settings(old: ServerRecord, given: Settings) -> Settings:
    return migration.with_migrated_cwd(old, given).fill_omitted(old.settings)


def has_new_destination(old: ServerSpec, new: ServerSpec) -> bool:
    """Whether another program or host would get to see the server's material."""
    return recipient_of(old) != recipient_of(new)


def recipient_of(spec: ServerSpec) -> object:
    """The program or host that gets the server's material. Digests of this are stored."""
    if spec.transport == "stdio":
        return spec.command, spec.args or []
    return origin(spec.url or ""), spec.authentication


def dropped_secrets(old: ServerRecord, new: ServerRecord) -> list[str]:
    """The names in the material of `old` that have no value in `new`."""
    kept = new.material.names.flat()
    return [name for name in old.material.names.flat() if name not in kept]


def next_record(
    old: ServerRecord | None, document: ConfiguredServer, without_material: RunAs
) -> ServerRecord:
    """The record of a whole document, or `old` itself if that makes no difference.

    `without_material` is who runs a new stdio server that has no secrets.
    """
    validate_spec(document)
    new = _record_of(document, old).with_tenancy(without_material)
    new = migration.without_migrated_cwd(old, new)
    changed = {part.path: after for part, _, after in parts.differences(old, new)}
    _validate(old, new, changed)
    if old is None:
        return new
    if not changed:
        return old
    if "rules" in changed:
        new = replace(new, rules_version=old.rules_version + 1)
    if "material" in changed:
        new = replace(new, last_check=None)
    # A person's grant must not pass for a machine's, and a machine's costs nothing to get again.
    is_machine = old.logs_in_as_machine or new.logs_in_as_machine
    changes_machine = is_machine and "settings.oauth" in changed
    if changes_machine or changed.keys() & {"url", "authentication", "oauth"}:
        new = replace(new, oauth=OAuthCredentials())
    return new.next_revision() if parts.fences(old, new) else new


def restore(mirrored: ConfiguredServer) -> ServerRecord:
    """A record from the mirror or a fork's parent. It was accepted once, so it is not checked."""
    record = _record_of(mirrored, None)
    record = replace(record, tenancy=mirrored.tenancy, suspended=mirrored.suspended)
    record = replace(record, previous_lock=lock_in_force(mirrored, mirrored.previous_lock))
    # The first release wrote neither a tenancy nor names of secrets, and had one user for all.
    record = record.with_tenancy("server")
    if record.tenancy and not mirrored.tenancy and mirrored.material_names is None:
        record = replace(record, tenancy=replace(record.tenancy, secrets_unknown=True))
    return record


def _validate(old: ServerRecord | None, new: ServerRecord, changed: dict[str, Any]) -> None:
    """Check the parts that change. The others may be from a release that accepted more."""
    carried = old.material if old and not has_new_destination(old.spec, new.spec) else Material()
    validate_entry(
        ConfiguredServer(
            **asdict(new.spec),
            settings=new.settings if any(p.startswith("settings.") for p in changed) else None,
            rules=list(new.rules) if changed.keys() & {"rules", "transport"} else None,
            confinement=new.confinement if changed.keys() & {"confinement", "transport"} else None,
            material=new.material.new_since(carried),
        )
    )
    # What is merged can outgrow the bounds of its shape, and could then not be read back.
    for path in changed.keys() & {"material", "materialNames", "confinement"}:
        with shapes.within(path):
            shapes.convert(msgspec.to_builtins(changed[path]), type(changed[path]))
    if "lock" in changed and new.lock and (request := new.package_request):
        validate_lock(new.lock, request)
    is_touched = new.confinement and changed.keys() & {"confinement", "command", "args"}
    if is_touched and (engine := engine_of(new.spec.command, new.spec.args)):
        problem = f"`{engine}` has the server run elsewhere, where no limit would bind it"
        raise shapes.InvalidField("confinement", problem)
    if new.logs_in_as_machine and not (new.spec.oauth and new.spec.oauth.client_id):
        raise shapes.InvalidField("oauth.clientId", "required for the grant client_credentials")
    exposed = new.tenancy and new.settings.run_as == "agent" and new.material_names
    if exposed and changed.keys() & {"settings.runAs", "material", "materialNames", "transport"}:
        problem = "the agent could read the secrets of a server that runs as `agent`"
        raise shapes.InvalidField("settings.runAs", problem)
    variables = {*(new.material.env or ()), *new.lost.env, *new.spec.referenced_names()}
    already_brokered = (old.confinement.broker if old else None) or {}
    for name in new.confinement.broker or ():
        if name not in variables and name not in already_brokered:
            problem = "the server has no such variable in material.env"
            raise shapes.InvalidField(f"confinement.broker.{name}", problem)
    before = old.confinement if old else Confinement()
    validate_broker(before, new.confinement, new.material.env or {}, new.spec.args or ())


def _record_of(document: ConfiguredServer, old: ServerRecord | None) -> ServerRecord:
    """Every part is normalized, so that equal configurations give equal records."""
    spec = shapes.narrow(document, ServerSpec)
    is_stdio = spec.transport == "stdio"
    spec = replace(spec, url=None) if is_stdio else replace(spec, command=None, args=None)
    settings = (document.settings or Settings()).without_defaults()
    material = (document.material or Material()).normalized()
    names = materials.union(document.material_names or MaterialNames())
    earlier_lock = None
    if old:
        earlier_lock = old.previous_lock if old.lock in (None, document.lock) else old.lock
    return replace(
        old or replace(ServerRecord.new(spec), rules_version=1 if document.rules else 0),
        spec=spec,
        settings=settings,
        material=material,
        lost=materials.without_value(names, spec, material),
        confinement=(document.confinement or Confinement()).normalized(),
        pins=document.pins if settings.pin_tools else None,
        rules=tuple(document.rules or ()),
        lock=lock_in_force(document, document.lock),
        previous_lock=lock_in_force(document, earlier_lock),
    )
