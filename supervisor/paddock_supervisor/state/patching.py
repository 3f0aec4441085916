"""Applies a JSON Merge Patch (RFC 7396) to a server's document."""

import functools
from typing import Any, Final

import msgspec
from msgspec import UNSET, inspect
from msgspec.structs import asdict, replace

from paddock_protocol import shapes
from paddock_protocol.config import ConfiguredServer, MergePatch
from paddock_protocol.confinement import (
    Confinement,
    NetworkLimits,
    is_allowed,
    validate_confinement,
)
from paddock_protocol.errors import ControlError
from paddock_protocol.pins import Pin
from paddock_protocol.servers import Material, MaterialNames, ServerSpec
from paddock_supervisor.state.changes import carry_over
from paddock_supervisor.state.records import ServerRecord

# A patch may have these, so that a reply to GET can be edited and sent back.
_ONLY_IN_REPLIES: Final = ("id", "revision", "etag")
_ONLY_IN_THE_MIRROR: Final = ("tenancy", "suspended", "previousLock")
_NOT_FOR_STDIO: Final = {"url": None, "authentication": "none", "oauth": None}
_NOT_FOR_REMOTE: Final = {"command": None, "args": None}


class _Preconditions(msgspec.Struct):
    etag: str | None = None
    revision: int | None = None


def apply_patch(old: ServerRecord, patch: MergePatch) -> ConfiguredServer:
    expected = shapes.convert(patch, _Preconditions)
    patch = {key: value for key, value in patch.items() if key not in _ONLY_IN_REPLIES}
    _check_fields(patch, _document_type(), "")
    for key in patch.keys() & _ONLY_IN_THE_MIRROR:
        raise shapes.InvalidField(key, "is only in the mirror, and no patch changes it")
    _check_preconditions(old, expected)
    patch = _implied_resets(patch, old.spec) | patch
    material, pins = patch.pop("material", {}), patch.pop("pins", UNSET)
    # The definition comes first, since it decides which of the stored parts carry over.
    of_spec = {key: patch.pop(key) for key in ServerSpec.__struct_encode_fields__ if key in patch}
    spec = _merge_struct(old.spec, of_spec)
    kept = replace(carry_over(old, spec), **asdict(spec))
    document = _merge_struct(replace(kept, material=None, pins=None), patch)
    document = replace(document, pins=kept.pins if pins is UNSET else _merge_pins(kept.pins, pins))
    document = _merge_material(document, kept.material or Material(), material)
    return allow_brokered_hosts(document, old.confinement)


def allow_brokered_hosts(document: ConfiguredServer, before: Confinement) -> ConfiguredServer:
    """Add each newly brokered host to a network limit, or its key could never be sent."""
    limits = document.confinement
    if not (limits and limits.network and limits.broker) or limits == before:
        return document
    with shapes.within("confinement"):
        validate_confinement(limits, document.transport)
    allowed = list(limits.network.allow)
    for name, hosts in limits.broker.items():
        for host in hosts:
            if host not in (before.broker or {}).get(name, ()) and not is_allowed(host, allowed):
                allowed.append(host)
    return replace(document, confinement=replace(limits, network=NetworkLimits(allowed)))


def _check_preconditions(old: ServerRecord, expected: _Preconditions) -> None:
    if expected.etag is not None and expected.etag != (etag := old.config().etag):
        raise ControlError(
            "mcp_revision_conflict",
            "the server has changed since this etag was read; read it again",
            {"currentRevision": old.revision, "currentEtag": etag},
        )
    if expected.revision is not None:
        old.require_revision(expected.revision)


def _implied_resets(patch: MergePatch, old: ServerSpec) -> MergePatch:
    """Resets the fields that lose their meaning under a new transport or authentication."""
    to_stdio = patch.get("transport", old.transport) == "stdio"
    implied: MergePatch = {}
    if to_stdio != (old.transport == "stdio"):
        implied |= _NOT_FOR_STDIO if to_stdio else _NOT_FOR_REMOTE
    if old.authentication == "oauth" and patch.get("authentication", "oauth") != "oauth":
        implied["oauth"] = None
    return implied


def _merge_pins(stored: dict[str, Pin] | None, patch: object) -> dict[str, Pin] | None:
    """Each pin is replaced whole, since a null inside a tool's definition is part of the tool."""
    if patch is None:
        return None
    pins = dict(stored or {})
    for name, pin in shapes.convert(patch, dict[str, Any], "pins").items():
        if pin is None:
            pins.pop(name, None)
        else:
            with shapes.within(f"pins.{name:.100}"):
                pins[name] = shapes.convert(pin, Pin)
    return pins


def _merge_material(document: ConfiguredServer, stored: Material, patch: Any) -> ConfiguredServer:
    """A null removes a secret's name along with its value, so that it does not count as missing."""
    if patch is None:
        return replace(document, material=None, material_names=None)
    names = document.material_names or MaterialNames()
    if isinstance(patch, dict) and isinstance(patch.get("headers"), dict):
        spelled = {name.lower(): name for name in (*names.headers, *(stored.headers or ()))}
        headers = {spelled.get(name.lower(), name): v for name, v in patch["headers"].items()}
        patch = patch | {"headers": headers}
    with shapes.within("material"):
        material = _merge_struct(stored, patch)

    def remaining(kind: str, known: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_merge(dict.fromkeys(known, True), patch.get(kind, {})) or ())

    names = MaterialNames(
        remaining("headers", names.headers),
        remaining("env", names.env),
        bool(patch.get("clientSecret", names.client_secret)),
    )
    return replace(document, material=material, material_names=names)


def _merge_struct(target: shapes.T, patch: object) -> shapes.T:
    try:
        merged = msgspec.json.encode(_merge(msgspec.to_builtins(target), patch))
    except RecursionError:
        raise shapes.InvalidField("body", "is nested too deeply") from None
    return shapes.decode(merged, type(target))


def _merge(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value)
    return merged


@functools.cache
def _document_type() -> inspect.Type:
    return inspect.type_info(ConfiguredServer)


def _check_fields(patch: object, shape: inspect.Type, path: str) -> None:
    """Refuse unknown fields before the merge, which would silently drop one that is null."""
    match shape, patch:
        case inspect.Metadata(type=inner), _:
            _check_fields(patch, inner, path)
        case inspect.UnionType(types=options), _:
            for option in options:
                _check_fields(patch, option, path)
        case inspect.StructType(fields=fields), dict(members):
            by_key = {field.encode_name: field for field in fields}
            for key, value in members.items():
                if key not in by_key:
                    raise shapes.InvalidField(f"{path}{key:.100}", "unknown field")
                if value is None and by_key[key].required:
                    raise shapes.InvalidField(path + key, "has no default, so null cannot reset it")
                _check_fields(value, by_key[key].type, f"{path}{key}.")
