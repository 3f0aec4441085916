"""Issues and deletes the limited tokens of the control API. They are stored with the identity."""

import secrets
from collections.abc import Mapping
from typing import Final

import trio
from msgspec.structs import replace

from paddock_protocol import limits, shapes
from paddock_protocol.errors import ControlError
from paddock_protocol.tokens import IssuedToken, LimitedToken, TokenRequest
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.state.identity import Identity, digest_of

# The wall clock jumps when a sandbox is paused and resumed, and trio's clock does not.
_CLOCK_CHECK_SECONDS: Final = 5.0


class Tokens:
    """Holds the Environment's current identity, with every token that belongs to it."""

    def __init__(self, registry: Registry, audit: AuditTrail, identity: Identity) -> None:
        self.identity = identity
        self._registry = registry
        self._audit = audit
        self._changed = trio.Event()

    def adopt(self, identity: Identity) -> None:
        self.identity = identity
        self._changed.set()
        self._changed = trio.Event()

    def find(self, digest: str) -> LimitedToken | None:
        token = self.identity.tokens.get(digest)
        return token if token and _seconds_left(token) > 0 else None

    def in_force(self) -> dict[str, LimitedToken]:
        """The tokens that have not expired, by their digests."""
        return {digest: token for digest in self.identity.tokens if (token := self.find(digest))}

    async def wait_until_ended(self, digest: str) -> None:
        """Return once the token has been deleted, has expired, or was dropped by a fork."""
        while token := self.find(digest):
            with trio.move_on_after(max(0, min(_seconds_left(token), _CLOCK_CHECK_SECONDS))):
                await self._changed.wait()

    async def create(self, request: TokenRequest) -> IssuedToken:
        issued = IssuedToken(f"token_{secrets.token_hex(10)}", f"pdk_{secrets.token_urlsafe(32)}")
        token = LimitedToken(
            issued.id, request.name, request.role, shapes.now(), request.expires_at
        )
        if _seconds_left(token) <= 0:
            raise shapes.InvalidField("expiresAt", "has passed already, by the daemon's clock")
        async with self._registry.writing():
            tokens = self.in_force()
            if len(tokens) >= limits.TOKENS:
                raise ControlError("limit_exceeded", f"at most {limits.TOKENS} tokens are allowed")
            await self._store(tokens | {digest_of(issued.token): token}, withdraws=False)
            self._audit.record("token.created", _describe(token))
        return issued

    async def delete(self, token_id: str) -> None:
        async with self._registry.writing():
            tokens = self.in_force()
            digest = next((key for key, token in tokens.items() if token.id == token_id), None)
            if digest is None:
                cause = "there is no token with this id; it may have expired"
                raise ControlError("token_not_found", cause)
            deleted = tokens.pop(digest)
            await self._store(tokens, withdraws=True)
            self._audit.record("token.deleted", _describe(deleted))

    async def _store(self, tokens: Mapping[str, LimitedToken], *, withdraws: bool) -> None:
        identity = replace(self.identity, tokens=dict(tokens))
        storage = self._registry.storage
        await storage.save(lambda store: store.save_identity(identity), withdraws=withdraws)
        self.adopt(identity)


def _seconds_left(token: LimitedToken) -> float:
    return (token.expires_at - shapes.now()).total_seconds() if token.expires_at else float("inf")


def _describe(token: LimitedToken) -> str:
    return f"{token.name} ({token.id}), with the role {token.role}"
