"""The variables by which a server's programs find the proxy, and come to trust the broker."""

import base64
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import ssl
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Final, NamedTuple

from paddock_supervisor.process.variables import node_proxy_settings

_PROXY_SETTING: Final = re.compile(
    r"(npm_config_)?(https?|all|no)_?proxy|(npm_config|pip|node_use_env)_proxy", re.IGNORECASE
)
_PROXIES: Final = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_EXEMPTIONS: Final = ("NO_PROXY", "no_proxy")

# These replace a program's roots, so their file has the machine's too.
_BUNDLES: Final = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "PIP_CERT", "npm_config_cafile"),
)
# These add to them. Node parses the whole file at each start, so theirs is kept short.
_ADDITIONS: Final = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
_JAVA_OPTIONS: Final = "JAVA_TOOL_OPTIONS"
_SYSTEM_BUNDLE: Final = "/etc/ssl/certs/ca-certificates.crt"
_MOST_BUNDLE_BYTES: Final = 4 << 20
# The daemon's own folders, and its TMPDIR, may be closed to the server's user.
_PARENT: Final = Path("/tmp")
_PREFIX: Final = "paddock-trust-"
_PUBLISHED: Final = 0o755
_ARMOR: Final = re.compile(rb"-----[A-Z ]+-----")
_CERTIFICATE: Final = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class Trust(NamedTuple):
    variables: dict[str, str]
    files: list[str]


def without_proxy(variables: Mapping[str, str]) -> dict[str, str]:
    """In a namespace the sandbox's proxy is out of reach. The daemon uses it for the server."""
    return {name: value for name, value in variables.items() if not _PROXY_SETTING.fullmatch(name)}


def through_proxy(variables: Mapping[str, str], url: str, own: Collection[str]) -> dict[str, str]:
    """Point the variables at the proxy.

    NO_PROXY is kept only if it is among the server's `own` variables. With the sandbox's, requests
    to the hosts that it exempts would carry the stand-in past the broker.
    """
    exemptions = {name: variables[name] for name in _EXEMPTIONS if name in own}
    names = (*_PROXIES, *map(str.lower, _PROXIES), "npm_config_proxy", "npm_config_https_proxy")
    proxied = without_proxy(variables) | exemptions | dict.fromkeys(names, url)
    return proxied | node_proxy_settings(proxied)


@contextlib.contextmanager
def trusting(authority: bytes, variables: Mapping[str, str]) -> Iterator[Trust]:
    """Variables that name files with `authority`, and with all that `variables` made trusted.

    Entering blocks. The folder is locked while in use, which also keeps systemd-tmpfiles off it.
    """
    _remove_abandoned()
    machine = [ssl.get_default_verify_paths().openssl_cafile, _SYSTEM_BUNDLE]
    with (
        tempfile.TemporaryDirectory(None, _PREFIX, _PARENT, ignore_cleanup_errors=True) as folder,
        _opened(folder, os.O_DIRECTORY) as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_SH)

        def publish(file_name: str, content: bytes) -> str:
            path = Path(folder, file_name)
            path.write_bytes(content)
            path.chmod(0o644)
            return str(path)

        def trusted(roots: list[str], names: Iterable[str]) -> list[bytes]:
            named = [variables[name] for name in names if name in variables]
            return [*_certificates([*roots, *named]), authority]

        everything = trusted(machine, _BUNDLES)
        bundle = publish("all.pem", b"\n".join(everything))
        extra = publish("extra.pem", b"\n".join(trusted([], _ADDITIONS)))
        store = publish("all.jks", _java_key_store(everything))
        java = f"-Djavax.net.ssl.trustStore={store} {variables.get(_JAVA_OPTIONS, '')}".rstrip()
        settings = dict.fromkeys(_BUNDLES, bundle) | dict.fromkeys(_ADDITIONS, extra)
        os.chmod(folder, _PUBLISHED)
        yield Trust(settings | {_JAVA_OPTIONS: java}, [bundle, extra, store])


def _java_key_store(certificates: list[bytes]) -> bytes:
    """The certificates in the JKS format, since Java reads no PEM bundle.

    Unlike PKCS #12 it takes them unparsed, so an odd one among the machine's roots stops no start.
    """
    entries: list[bytes] = []
    for certificate in certificates:
        with contextlib.suppress(ValueError):
            der = base64.b64decode(_ARMOR.sub(b"", certificate))
            # The tag of a trusted certificate, its alias, its date, its type and its length.
            head = struct.pack(">IH8sQH5sI", 2, 8, b"%08d" % len(entries), 0, 5, b"X.509", len(der))
            entries.append(head + der)
    store = struct.pack(">III", 0xFEEDFEED, 2, len(entries)) + b"".join(entries)
    # The format's checksum begins with the password, here Java's default, and a fixed phrase.
    salt = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
    return store + hashlib.sha1(salt + store, usedforsecurity=False).digest()


def _remove_abandoned() -> None:
    """Remove the folders of killed daemons. An unpublished one may be about to be locked."""
    for folder in _PARENT.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _opened(folder, os.O_DIRECTORY | os.O_NOFOLLOW) as lock:
            found = os.fstat(lock)
            if found.st_uid == os.geteuid() and found.st_mode & 0o777 == _PUBLISHED:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _certificates(paths: Iterable[str]) -> list[bytes]:
    """Read only the certificates: anyone can read the copy, and such a file may hold a key too.

    The agent or the server may be able to make a file endless, or to put a pipe in its place.
    """
    found: list[bytes] = []
    for path in filter(os.path.isfile, dict.fromkeys(map(os.path.realpath, paths))):
        with contextlib.suppress(OSError), _opened(path, os.O_NONBLOCK) as file:
            found += _CERTIFICATE.findall(os.read(file, _MOST_BUNDLE_BYTES))
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def _opened(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
