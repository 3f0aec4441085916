"""The signed token by which a client with a private key authenticates (RFC 7523, section 2.2)."""

import secrets
import time
from typing import Final

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from paddock_protocol.remedies import Remedy
from paddock_protocol.settings import OAuthOverrides
from paddock_supervisor.oauth.failures import OAuthFailure, quote_text
from paddock_supervisor.state.oauth import GrantTerms

ASSERTION_TYPE: Final = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"

_LIFETIME_SECONDS: Final = 300
_FOR_RSA: Final = ("RS256", "PS256", "RS384", "PS384", "RS512", "PS512")
_FOR_CURVE: Final = {"secp256r1": ("ES256",), "secp384r1": ("ES384",), "secp521r1": ("ES512",)}

_Key = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey


def signed_assertion(pem: str, terms: GrantTerms, overrides: OAuthOverrides) -> str:
    """By default the issuer is the audience, since metadata can name anyone's token endpoint."""
    key = _load(pem)
    offered = terms.signing_algorithms
    usable = [each for each in _algorithms_for(key) if each in offered or not offered]
    if not usable:
        cause = f"its private key signs with none of {quote_text(', '.join(offered))}"
        raise OAuthFailure(cause, Remedy("renew_credentials"))
    now, by_issuer = int(time.time()), overrides.assertion_audience == "issuer"
    claims = {
        "iss": terms.client.id,
        "sub": terms.client.id,
        "aud": (terms.issuer or terms.provider) if by_issuer else terms.token_endpoint,
        "jti": secrets.token_urlsafe(16),
        "iat": now,
        "exp": now + _LIFETIME_SECONDS,
    }
    headers = {"kid": overrides.key_id} if overrides.key_id else None
    return jwt.encode(claims, key, usable[0], headers)


def _load(pem: str) -> _Key:
    try:
        key = load_pem_private_key(pem.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, _Key) and _algorithms_for(key)):
        cause = "its private key is not an unencrypted RSA, NIST curve or Ed25519 key in PEM"
        raise OAuthFailure(cause, Remedy("renew_credentials"))
    return key


def _algorithms_for(key: _Key) -> tuple[str, ...]:
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return _FOR_CURVE.get(key.curve.name, ())
    return _FOR_RSA if isinstance(key, rsa.RSAPrivateKey) else ("EdDSA",)
