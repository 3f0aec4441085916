"""The parts of a server's configuration, and what a change of each one means.

The revision, the events' `changes`, and which changes go on when the disk fails all follow from
`PARTS`. Each setting is a part, and is declared in `paddock_protocol.settings`.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final, NamedTuple

import msgspec
from msgspec.structs import replace

from paddock_protocol.confinement import Confinement
from paddock_protocol.servers import ServerSpec, ToolPolicy
from paddock_protocol.settings import SETTINGS, Setting
from paddock_protocol.shapes import InvalidField
from paddock_supervisor.state import material as materials
from paddock_supervisor.state.records import ServerRecord

# A question about a change, given the value before it and the value after it.
_Predicate = Callable[[Any, Any], bool]


def _always(before: object, after: object) -> bool:
    return True


def _never(before: object, after: object) -> bool:
    return False


class Part(NamedTuple):
    """`path` is the part's place in the document. `Setting` explains the last three fields."""

    path: str
    value_in: Callable[[ServerRecord], Any]
    fences: _Predicate = _always
    restricts: _Predicate = _never
    in_events: bool = True


def _denies_more(old: ToolPolicy, new: ToolPolicy) -> bool:
    """Whether some tool that `old` permits is refused by `new`."""
    before, now = set(old.tools), set(new.tools)
    if new.mode == "allow":
        return old.mode != "allow" or not before <= now
    if new.mode == "all":
        return False
    return bool({"all": now, "deny": now - before, "allow": now & before}[old.mode])


def _changes_more_than_hosts(old: Confinement, new: Confinement) -> bool:
    """The daemon itself enforces the list of hosts, so a running process can be given another."""
    return not (old.network and new.network) or replace(old, network=new.network) != new


def encoded_rules(record: ServerRecord) -> list[msgspec.Raw]:
    """Rules are compared as JSON, since in Python a schema's `true` would equal its `1`."""
    return [msgspec.Raw(msgspec.json.encode(rule, order="deterministic")) for rule in record.rules]


def _part_of(setting: Setting) -> Part:
    return Part(
        f"settings.{setting.key}",
        lambda record: setting.value_in(record.settings),
        _always if setting.fences else _never,
        setting.restricts or _never,
        setting.in_events,
    )


PARTS: Final = (
    Part("name", attrgetter("spec.name")),
    Part("transport", attrgetter("spec.transport")),
    Part("url", attrgetter("spec.url"), in_events=False),
    Part("command", attrgetter("spec.command")),
    Part("args", attrgetter("spec.args"), in_events=False),
    Part("enabled", attrgetter("spec.enabled"), restricts=lambda _, enabled: not enabled),
    Part("authentication", attrgetter("spec.authentication")),
    Part("oauth", attrgetter("spec.oauth")),
    Part("toolPolicy", attrgetter("spec.tool_policy"), restricts=_denies_more),
    *map(_part_of, SETTINGS),
    Part("pins", attrgetter("pins"), fences=_never, in_events=False),
    Part(
        "rules",
        encoded_rules,
        fences=_never,
        restricts=lambda before, after: any(rule not in before for rule in after),
    ),
    Part(
        "confinement",
        attrgetter("confinement"),
        fences=_changes_more_than_hosts,
        restricts=lambda _, after: bool(after),
    ),
    # A first lock only records what the command already stood for.
    Part("lock", attrgetter("lock"), fences=lambda before, _: before is not None, in_events=False),
    Part("materialNames", attrgetter("material_names"), fences=_never),
    # Whether this one fences depends on the rest of the record: see `_is_rotation`.
    Part("material", attrgetter("material"), fences=_never, in_events=False),
)


class Difference(NamedTuple):
    part: Part
    before: Any
    after: Any


def differences(old: ServerRecord | None, new: ServerRecord) -> list[Difference]:
    """For a new server: its definition, and every other part that does not have its default."""
    if old is None:
        definition = (part for part in PARTS if part.path in ServerSpec.__struct_encode_fields__)
        given = (Difference(part, None, part.value_in(new)) for part in definition)
        blank = ServerRecord(id=new.id, revision=0, spec=new.spec)
        return [each for each in given if each.after is not None] + differences(blank, new)
    compared = (Difference(part, part.value_in(old), part.value_in(new)) for part in PARTS)
    return [each for each in compared if each.before != each.after]


def fences(old: ServerRecord, new: ServerRecord) -> bool:
    """Whether the change takes a new revision."""
    return (
        old.run_as != new.run_as
        or old.may_follow != new.may_follow
        or (old.material != new.material and not _is_rotation(old, new))
        or any(part.fences(before, after) for part, before, after in differences(old, new))
    )


def _is_rotation(old: ServerRecord, new: ServerRecord) -> bool:
    """Whether the material differs just by new values for credentials and for missing names."""
    before, after = old.material, new.material
    given = after.new_since(before)
    try:
        return after == materials.apply_rotation(before, old.spec, old.missing, given)
    except InvalidField:
        return False


def takes_access_away(old: ServerRecord, new: ServerRecord) -> bool:
    """Whether the change must take effect even if it cannot be stored."""
    return (
        (new.suspended and not old.suspended)
        or (old.has_credentials and not new.has_credentials)
        or (new.revision == old.revision and new.material != old.material)
        or any(part.restricts(before, after) for part, before, after in differences(old, new))
    )
