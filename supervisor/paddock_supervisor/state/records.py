"""A server as it is stored, and the rules by which one revision becomes the next."""

import secrets
from collections.abc import Iterator
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from paddock_protocol.lifecycle import ConfiguredServer
from paddock_protocol.pins import Pin
from paddock_protocol.servers import Check, Material, Server, ServerSpec, Settings
from paddock_protocol.validation import origin
from paddock_supervisor.state.oauth import OAuthCredentials


class ServerRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One row of the database, so a definition is never paired with another's secrets."""

    id: str
    revision: int
    spec: ServerSpec
    settings: Settings = field(default_factory=Settings)
    material: Material = field(default_factory=Material)
    oauth: OAuthCredentials = field(default_factory=OAuthCredentials)
    pins: dict[str, Pin] | None = None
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
        return cls.new(configured)._with_settings(configured.settings, configured.pins)

    @property
    def has_credentials(self) -> bool:
        return bool(self.material or self.oauth.grant)

    def secrets(self) -> Iterator[str]:
        for value in (self.material.headers or {}).values():
            # A server that complains of a token quotes it without its scheme.
            yield from (value, value.strip().partition(" ")[2])
        yield from (self.material.env or {}).values()
        yield self.material.client_secret or ""
        yield from self.oauth.secrets()

    def redefined(self, spec: ServerSpec, material: Material | None) -> Self:
        """The next revision. Secrets never follow a server to another destination unasked."""
        old = self.spec
        if material is None:
            material = self.material if _destination(old) == _destination(spec) else Material()
        same_grant = (old.url, old.authentication, old.oauth) == (
            spec.url,
            spec.authentication,
            spec.oauth,
        )
        return self._next(
            spec=ServerSpec(**spec.spec_fields()),
            material=material,
            oauth=self.oauth if same_grant else OAuthCredentials(),
        )

    def reconfigured(self, configured: ConfiguredServer) -> Self:
        """Approvals are no reason for a revision, and stay unless others are given."""
        same = configured.spec_fields() == self.spec.spec_fields()
        base = (
            self
            if same and configured.settings == self.settings
            else self.redefined(configured, None)
        )
        pins = self.pins if configured.pins is None else configured.pins
        return base._with_settings(configured.settings, pins)

    def resettled(self, settings: Settings) -> Self:
        return self._next()._with_settings(settings, self.pins)

    def authorized(self, oauth: OAuthCredentials) -> Self:
        return self._next(oauth=oauth)

    def without_credentials(self) -> Self:
        return self._next(material=Material(), oauth=OAuthCredentials())

    def exported(self) -> ConfiguredServer:
        return ConfiguredServer(**self.spec.spec_fields(), settings=self.settings, pins=self.pins)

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
            settings=Settings(**settings.settings_fields()),
            pins=pins if settings.pin_tools else None,
        )


def _destination(spec: ServerSpec) -> object:
    """Who gets to see a server's material."""
    return spec.url and origin(spec.url), spec.command, spec.args or [], spec.authentication
