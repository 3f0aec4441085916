"""A server as it is stored. `changes.py` has the rules by which one record becomes the next."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec import UNSET, Struct, field
from msgspec.structs import asdict, replace

from paddock_protocol import references, shapes
from paddock_protocol.config import ConfiguredServer, ServerConfig, Tenancy
from paddock_protocol.confinement import Confinement
from paddock_protocol.credentials import Credential, declared
from paddock_protocol.errors import ControlError
from paddock_protocol.package_commands import PackageRequest, request_of
from paddock_protocol.packages import PackageLock
from paddock_protocol.pins import Pin
from paddock_protocol.rules import Rule
from paddock_protocol.servers import (
    Check,
    CredentialNames,
    Material,
    MaterialNames,
    RunAs,
    Server,
    ServerSpec,
)
from paddock_protocol.settings import Settings
from paddock_protocol.stand_ins import visible_part
from paddock_supervisor.state import material as materials
from paddock_supervisor.state.oauth import OAuthCredentials


class ServerRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One row of the database, so a definition is never paired with another's secrets.

    `lost` names the secrets whose values were left behind by a reboot, a fork or a change of
    destination. Only a stdio server has a `tenancy`. `file_digests` are those of its files in
    `--secrets-dir`, by name, as they were last seen.
    """

    id: str
    revision: int
    spec: ServerSpec
    settings: Settings = field(default_factory=Settings)
    material: Material = field(default_factory=Material)
    lost: MaterialNames = field(default_factory=MaterialNames)
    file_digests: dict[str, str] = field(default_factory=dict)
    oauth: OAuthCredentials = field(default_factory=OAuthCredentials)
    tenancy: Tenancy | None = None
    confinement: Confinement = field(default_factory=Confinement)
    pins: dict[str, Pin] | None = None
    rules: tuple[Rule, ...] = ()
    rules_version: int = 0
    lock: PackageLock | None = None
    previous_lock: PackageLock | None = None
    suspended: bool = False
    last_check: Check | None = None
    # Only `StoredServer.under_baseline` sets this, in a record that is never stored.
    starts_in_root: bool = False

    def __repr__(self) -> str:
        return f"ServerRecord({self.spec.name!r}, revision={self.revision})"

    @classmethod
    def new(cls, spec: ServerSpec, material: Material | None = None) -> Self:
        # The capital letter keeps an id from ever being a valid name.
        return cls(
            id="S" + secrets.token_hex(10),
            revision=1,
            spec=shapes.narrow(spec, ServerSpec),
            material=material or Material(),
        )

    @property
    def has_credentials(self) -> bool:
        return bool(self.material or self.oauth.grant)

    @property
    def logs_in_as_machine(self) -> bool:
        grant = self.settings.oauth and self.settings.oauth.grant
        return self.spec.authentication == "oauth" and grant == "client_credentials"

    @property
    def missing(self) -> MaterialNames:
        needed = {*self.spec.referenced_names(), *(self.confinement.broker or ())}
        unfilled = needed.difference(self.material.env or ())
        return materials.union(self.lost, MaterialNames(env=tuple(unfilled)))

    @property
    def material_names(self) -> MaterialNames:
        return materials.union(self.material.names, self.missing)

    @property
    def may_lack_unnamed_secrets(self) -> bool:
        """True after seeding from the first release's mirror, which had no `materialNames`."""
        if self.tenancy:
            return self.tenancy.secrets_unknown
        return self.spec.authentication != "none" and not self.material_names

    @property
    def run_as(self) -> RunAs:
        override = self.settings.run_as
        if override is not UNSET and override != "auto":
            return override
        return self.tenancy.run_as if self.tenancy else "server"

    @property
    def has_migrated_cwd(self) -> bool:
        return bool(self.tenancy and self.tenancy.cwd_migrated)

    @property
    def may_follow(self) -> bool:
        """Whether it may start in a folder that the agent chooses, whose code it would then run."""
        has_fixed_folder = self.settings.cwd or self.starts_in_root
        return self.tenancy is not None and not (has_fixed_folder or self.material_names)

    def in_folder(self, folder: str | None) -> Self:
        """The record from which to start a process that follows `folder`. It is never stored."""
        if folder is None or not self.may_follow:
            return self
        return replace(self, settings=replace(self.settings, cwd=folder))

    @property
    def key(self) -> str:
        """The key under which a stdio server's own uid and HOME are kept."""
        assert self.tenancy is not None
        return self.tenancy.key

    @property
    def package_request(self) -> PackageRequest | None:
        """None unless its command and its settings let it be locked."""
        return request_of(self.spec.command, self.spec.args, self.settings.install)

    @property
    def locked_request(self) -> PackageRequest:
        """The `package_request` of a server that is known to have one."""
        request = self.package_request
        assert request is not None
        return request

    def arguments(self) -> list[str]:
        """The arguments, with secrets in place of their references. None may be `missing`."""
        values = self.material.env or {}
        return [references.filled_argument(each, values) for each in self.spec.args or ()]

    def filled_url(self) -> str:
        return references.filled_url(self.spec.url or "", self.material.env or {})

    def variables(self) -> dict[str, str]:
        return (self.settings.env or {}) | (self.material.env or {})

    def process_secrets(self) -> dict[str, str]:
        """The secret variables as a connection holds them. A brokered value stays in the daemon."""
        brokered = self.confinement.broker or {}
        values = self.material.env or {}
        return {k: visible_part(k, v) if k in brokered else v for k, v in values.items()}

    def credential_names(self) -> CredentialNames:
        return CredentialNames(self.material.names.flat(), self.missing.flat())

    def secrets(self) -> Iterator[str]:
        """Every write-only value, whether or not it is a credential."""
        yield from materials.values_of(self.material)
        yield from self.oauth.secrets()

    def credentials(self) -> Iterator[Credential]:
        yield from materials.credentials_in(self.material, self.spec)
        yield from (declared("oauth", value, "Bearer ") for value in self.oauth.secrets())

    def next_revision(self) -> Self:
        return replace(self, revision=self.revision + 1, last_check=None)

    def require_revision(self, expected: int) -> None:
        if self.revision != expected:
            cause = f"the server is at revision {self.revision}, not {expected}; read it again"
            raise ControlError("mcp_revision_conflict", cause, {"currentRevision": self.revision})

    def without_credentials(self) -> Self:
        record = replace(self.next_revision(), file_digests={})
        return replace(record, material=Material(), lost=MaterialNames(), oauth=OAuthCredentials())

    def with_tenancy(self, without_material: RunAs) -> Self:
        """Choose who runs the server. The choice is kept until the server is given material."""
        if self.spec.transport != "stdio":
            return replace(self, tenancy=None)
        tenancy = self.tenancy or Tenancy(without_material, secrets.token_hex(8))
        if self.material_names:
            tenancy = Tenancy("private", tenancy.key)
        return replace(self, tenancy=tenancy)

    def export_entry(self) -> ConfiguredServer:
        """Defaults are written out, since applying the entry keeps whatever it omits."""
        return ConfiguredServer(
            **asdict(self.spec),
            settings=self.settings.with_defaults(),
            pins=self.pins,
            rules=list(self.rules),
            confinement=self.confinement,
            material_names=self.material_names,
            lock=self.lock,
        )

    def document(self) -> ConfiguredServer:
        """The export entry with its secrets, from which `next_record` would make this record."""
        # A name that only a reference or the broker needs is left out, so that it goes with them.
        names = materials.union(self.material.names, self.lost)
        return replace(self.export_entry(), material=self.material, material_names=names)

    def mirror_entry(self) -> ConfiguredServer:
        """The mirror is never applied over other servers, so it can leave defaults out.

        A command always has `install`, since its absence marks the mirror of an earlier release.
        """
        install = self.settings.with_defaults().install if self.tenancy else self.settings.install
        return replace(
            self.export_entry(),
            settings=replace(self.settings, install=install),
            rules=list(self.rules) or None,
            confinement=self.confinement or None,
            material_names=self.material_names or None,
            previous_lock=self.previous_lock,
            tenancy=self.tenancy,
            suspended=self.suspended,
        )

    def config(self) -> ServerConfig:
        entry = self.export_entry()
        everything = msgspec.json.encode([self.id, self.revision, entry], order="deterministic")
        etag = hashlib.sha256(everything).hexdigest()[:32]
        return ServerConfig(**asdict(entry), id=self.id, revision=self.revision, etag=etag)

    def as_server(self, environment_id: str) -> Server:
        return Server(
            **asdict(self.spec),
            id=self.id,
            environment_id=environment_id,
            revision=self.revision,
            credential_configured=self.has_credentials,
            last_check=self.last_check,
        )
