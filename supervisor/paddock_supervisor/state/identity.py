"""Which Environment a daemon is, and the tokens that give access to it."""

import hashlib
import secrets
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from paddock_protocol.tokens import LimitedToken
from paddock_supervisor.base.files import CannotServe


class Identity(Struct, frozen=True, omit_defaults=True):
    """A fork records its ancestors, since it may be restarted with their id and token as flags.

    `tokens` are the limited ones, each under the digest of its value.
    """

    environment_id: str
    control_token: str
    harness_token: str
    ancestors: tuple[str, ...] = ()
    ancestor_token_digests: tuple[str, ...] = ()
    seeded_from_mirror: bool = False
    tokens: dict[str, LimitedToken] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Identity({self.environment_id!r})"

    @classmethod
    def new(cls, environment_id: str, *, seeded_from_mirror: bool = False) -> Self:
        control, harness = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        return cls(environment_id, control, harness, seeded_from_mirror=seeded_from_mirror)

    def knows(self, token: str) -> bool:
        """Whether this Environment or an ancestor has given `token` to anyone."""
        own = map(digest_of, (self.control_token, self.harness_token))
        return digest_of(token) in (*own, *self.ancestor_token_digests, *self.tokens)

    def fork(self, environment_id: str, control_token: str | None = None) -> Self:
        child = self.new(environment_id)
        return replace(
            child,
            control_token=control_token or child.control_token,
            ancestors=(*self.ancestors, self.environment_id),
            ancestor_token_digests=(*self.ancestor_token_digests, digest_of(self.control_token)),
        )

    def with_flags(self, environment_id: str, control_token: str | None) -> Self:
        """The identity to use, given the id and the control token in the daemon's flags."""
        if environment_id in self.ancestors:
            return self
        if environment_id != self.environment_id:
            raise CannotServe(
                f"it belongs to Environment {self.environment_id}, not {environment_id}"
            )
        if control_token is None or digest_of(control_token) in self.ancestor_token_digests:
            return self
        return replace(self, control_token=control_token)


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
