"""A server as it is stored, and the rules by which one revision becomes the next."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Self

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from paddock_protocol import references
from paddock_protocol.confinement import Confinement, validate_confinement
from paddock_protocol.credentials import Credential, declared
from paddock_protocol.lifecycle import ConfiguredServer, Tenancy
from paddock_protocol.pins import Pin
from paddock_protocol.rules import Rule, validate_rules
from paddock_protocol.servers import (
    Check,
    CredentialNames,
    Material,
    MaterialNames,
    RunAs,
    Server,
    ServerSpec,
    Settings,
)
from paddock_protocol.shapes import invalid
from paddock_protocol.validation import origin, validate_material
from paddock_supervisor.state import material as materials
from paddock_supervisor.state.oauth import OAuthCredentials


class ServerRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One row of the database, so a definition is never paired with another's secrets.

    `lost` names material whose values did not come along. Only a stdio server has a `tenancy`.
    """

    id: str
    revision: int
    spec: ServerSpec
    settings: Settings = field(default_factory=Settings)
    material: Material = field(default_factory=Material)
    lost: MaterialNames = field(default_factory=MaterialNames)
    oauth: OAuthCredentials = field(default_factory=OAuthCredentials)
    tenancy: Tenancy | None = None
    confinement: Confinement = field(default_factory=Confinement)
    pins: dict[str, Pin] | None = None
    rules: tuple[Rule, ...] = ()
    rules_version: int = 0
    suspended: bool = False
    last_check: Check | None = None

    def __repr__(self) -> str:
        return f"ServerRecord({self.spec.name!r}, revision={self.revision})"

    @classmethod
    def new(cls, spec: ServerSpec, material: Material | None = None) -> Self:
        # The capital letter keeps an id from ever being a valid name.
        return cls(
            id="S" + secrets.token_hex(10),
            revision=1,
            spec=ServerSpec(**spec.spec_fields()),
            material=material or Material(),
        )

    @classmethod
    def imported(cls, configured: ConfiguredServer) -> Self:
        return cls.new(configured).reconfigured(configured, first=True)

    @classmethod
    def restored(cls, mirrored: ConfiguredServer) -> Self:
        """A mirror that names no tenancy is from when the server user ran every server."""
        record = cls.imported(mirrored)
        record = replace(record, tenancy=mirrored.tenancy, suspended=mirrored.suspended)
        return record.housed("server")

    @property
    def has_credentials(self) -> bool:
        return bool(self.material or self.oauth.grant)

    @property
    def missing(self) -> MaterialNames:
        unfilled = set(self.spec.referenced_names()).difference(self.material.env or ())
        return materials.joined(self.lost, MaterialNames(env=tuple(unfilled)))

    @property
    def material_names(self) -> MaterialNames:
        return materials.joined(materials.names_of(self.material), self.missing)

    @property
    def run_as(self) -> RunAs:
        override = self.settings.run_as
        if override is not UNSET and override != "auto":
            return override
        return self.tenancy.run_as if self.tenancy else "server"

    @property
    def key(self) -> str:
        """What a stdio server's own uid and HOME follow."""
        assert self.tenancy is not None
        return self.tenancy.key

    def arguments(self) -> list[str]:
        """With their references filled, as is the URL below. Nothing may be `missing`."""
        values = self.material.env or {}
        return [references.filled_argument(each, values) for each in self.spec.args or ()]

    def filled_url(self) -> str:
        return references.filled_url(self.spec.url or "", self.material.env or {})

    def variables(self) -> dict[str, str]:
        return (self.settings.env or {}) | (self.material.env or {})

    def held_values(self) -> dict[str, str]:
        """Of `material.env`, what a connection has to be made anew for: not what is brokered."""
        brokered = self.confinement.broker or {}
        return {k: "" if k in brokered else v for k, v in (self.material.env or {}).items()}

    def credential_names(self) -> CredentialNames:
        return CredentialNames(materials.names_of(self.material).flat(), self.missing.flat())

    def secrets(self) -> Iterator[str]:
        """Every write-only value."""
        yield from materials.values_of(self.material)
        yield from self.oauth.secrets()

    def credentials(self) -> Iterator[Credential]:
        yield from materials.credentials_in(self.material, self.spec)
        yield from (declared("oauth", value, "Bearer ") for value in self.oauth.secrets())

    def housed(self, without_material: RunAs) -> Self:
        """With someone chosen to run it. A server that has material is never the agent's."""
        if self.spec.transport != "stdio":
            validate_rules(self.rules, runs_here=False)
            return replace(self, tenancy=None, confinement=Confinement())
        tenancy = self.tenancy or Tenancy(without_material, secrets.token_hex(8))
        if self.material_names:
            if self.settings.run_as == "agent":
                problem = "the agent could read the secrets of a server that runs as `agent`"
                raise invalid("runAs", problem)
            tenancy = replace(tenancy, run_as="private")
        return replace(self, tenancy=tenancy)

    def redefined(self, spec: ServerSpec, material: Material | None) -> Self:
        """The next revision. Secrets never follow a server to another destination unasked."""
        old = self.spec
        wanted = MaterialNames()
        if material is None:
            wanted = materials.joined(materials.names_of(self.material), self.lost)
            material = self.material if _destination(old) == _destination(spec) else Material()
        same_login = old.authentication == spec.authentication and old.oauth == spec.oauth
        same_grant = same_login and old.url == spec.url
        return self._next(
            spec=ServerSpec(**spec.spec_fields()),
            material=material,
            lost=materials.lacking(wanted, spec, material),
            oauth=self.oauth if same_grant else OAuthCredentials(),
        )

    def reconfigured(self, configured: ConfiguredServer, *, first: bool = False) -> Self:
        """What a document leaves out stays. Pins, rules and names raise no revision."""
        given = configured.confinement
        limits = self.confinement if given is None else given.alone()
        same = first or (
            configured.spec_fields() == self.spec.spec_fields()
            and configured.settings.over(self.settings) == self.settings
            and limits == self.confinement
        )
        record = replace(self if same else self.redefined(configured, None), confinement=limits)
        if configured.material_names is not None:
            wanted = materials.joined(configured.material_names)
            if wanted != record.material_names:
                lost = materials.lacking(wanted, configured, record.material)
                record = replace(record, lost=lost)
        if configured.rules is not None and tuple(configured.rules) != self.rules:
            record = record.ruled(configured.rules)
        pins = self.pins if configured.pins is None else configured.pins
        return record._with_settings(configured.settings, pins)

    def resettled(self, settings: Settings) -> Self:
        return self._next()._with_settings(settings, self.pins)

    def ruled(self, rules: Iterable[Rule]) -> Self:
        return replace(self, rules=tuple(rules), rules_version=self.rules_version + 1)

    def confined(self, confinement: Confinement) -> Self:
        validate_confinement(confinement, self.spec.transport)
        for name in confinement.broker or ():
            if name not in self.material_names.env:
                raise invalid(f"broker.{name}", "the server has no such variable in material.env")
        return self._next(confinement=confinement.alone())

    def authorized(self, oauth: OAuthCredentials) -> Self:
        return self._next(oauth=oauth)

    def rotated(self, new: Material) -> Self:
        validate_material(self.spec, new)
        material = materials.rotated(self.material, self.spec, self.missing, new)
        lost = materials.lacking(self.lost, self.spec, material)
        return replace(self, material=material, lost=lost, last_check=None)

    def without_credentials(self) -> Self:
        return self._next(material=Material(), lost=MaterialNames(), oauth=OAuthCredentials())

    def exported(self) -> ConfiguredServer:
        return ConfiguredServer(
            **self.spec.spec_fields(),
            settings=self.settings,
            pins=self.pins,
            rules=list(self.rules) or None,
            confinement=self.confinement or None,
            material_names=self.material_names or None,
        )

    def mirrored(self) -> ConfiguredServer:
        return replace(self.exported(), tenancy=self.tenancy, suspended=self.suspended)

    def forked(self) -> Self:
        return self.restored(replace(self.mirrored(), suspended=False))

    def published(self, environment_id: str) -> Server:
        return Server(
            **self.spec.spec_fields(),
            id=self.id,
            environment_id=environment_id,
            revision=self.revision,
            credential_configured=self.has_credentials,
            last_check=self.last_check,
        )

    def _next(self, **changes: object) -> Self:
        return replace(self, revision=self.revision + 1, last_check=None, **changes)

    def _with_settings(self, settings: Settings, pins: dict[str, Pin] | None) -> Self:
        return replace(
            self,
            settings=settings.over(self.settings),
            pins=pins if settings.pin_tools else None,
        )


def _destination(spec: ServerSpec) -> object:
    """Who gets to see a server's material."""
    return spec.url and origin(spec.url), spec.command, spec.args or [], spec.authentication
