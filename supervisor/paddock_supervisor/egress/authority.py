"""The certificate authority with which the proxy answers TLS in the name of a brokered host.

Each process gets a new one, which only that process trusts. Its key is never written to a file.
"""

import functools
import secrets
import ssl
from datetime import timedelta
from typing import Final

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from paddock_protocol.confinement import Destination, address_of
from paddock_protocol.shapes import now
from paddock_supervisor.egress.hosts import spellings_of
from paddock_supervisor.process.keeper import kernel

_PEM: Final = serialization.Encoding.PEM
_HOSTS_REMEMBERED: Final = 32
# A sandbox's clock jumps when it is resumed, and a process may run for as long as it likes.
_MARGIN: Final = timedelta(days=3650)
_USES: Final = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


class Authority:
    def __init__(self) -> None:
        self._key = _new_key()
        self._name = _name(f"Paddock broker {secrets.token_hex(4)}")
        self.certificate = self._issue(
            self._name,
            self._key,
            (x509.BasicConstraints(ca=True, path_length=0), True),
            (_usage("key_cert_sign"), True),
        )
        self.context_for = functools.lru_cache(_HOSTS_REMEMBERED)(self._new_context)

    def _new_context(self, destination: Destination) -> ssl.SSLContext:
        key = _new_key()
        names = [
            x509.IPAddress(address) if (address := address_of(host)) else x509.DNSName(host)
            for host, _ in spellings_of(destination)
        ]
        certificate = self._issue(
            _name("Paddock brokered host"),
            key,
            (x509.BasicConstraints(ca=False, path_length=None), True),
            (_usage("digital_signature"), True),
            (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
            (x509.SubjectAlternativeName(names), False),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # `ssl` takes a key only by a path.
        with open(kernel.memory_file(), "wb", buffering=0) as file:
            pkcs8, unencrypted = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            # Chromium can be told to trust a key only if its certificate is in the chain.
            chain = certificate + self.certificate
            file.write(chain + key.private_bytes(_PEM, pkcs8, unencrypted))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        *extensions: tuple[x509.ExtensionType, bool],
    ) -> bytes:
        public, serial = key.public_key(), x509.random_serial_number()
        draft = x509.CertificateBuilder(
            self._name, subject, public, serial, now() - _MARGIN, now() + _MARGIN
        )
        # Python 3.13 refuses a chain that lacks these two.
        identifiers = (
            (x509.SubjectKeyIdentifier.from_public_key(public), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        )
        for extension, critical in (*extensions, *identifiers):
            draft = draft.add_extension(extension, critical)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _new_key() -> ec.EllipticCurvePrivateKey:
    """Uses the kernel's randomness, since two forks of a sandbox share OpenSSL's random state."""
    curve = ec.SECP256R1()
    return ec.derive_private_key(1 + secrets.randbits(curve.key_size - 1), curve)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(only: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{use: use == only for use in _USES})
