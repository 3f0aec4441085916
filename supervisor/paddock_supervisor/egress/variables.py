"""The variables by which a server's programs find the proxy, and come to trust the broker."""

import contextlib
import fcntl
import os
import re
import ssl
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Final

_PROXY_SETTING: Final = re.compile(r"(npm_config_|pip_)?((https?|all|no)_?)?proxy", re.IGNORECASE)
_PROXIES: Final = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_EXEMPTIONS: Final = ("NO_PROXY", "no_proxy")

# These replace a program's roots, so their file has the machine's too.
_BUNDLES: Final = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "PIP_CERT", "npm_config_cafile"),
)
# These add to them. Node parses the whole file at each start, so theirs is kept short.
_ADDITIONS: Final = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
_SYSTEM_BUNDLE: Final = "/etc/ssl/certs/ca-certificates.crt"
_CERTIFICATE: Final = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def through_proxy(variables: Mapping[str, str], url: str, own: Collection[str]) -> dict[str, str]:
    """The sandbox's NO_PROXY goes, or what it exempts would fail unseen. A server's `own` stays."""
    kept = {
        name: value
        for name, value in variables.items()
        if not _PROXY_SETTING.fullmatch(name) or (name in _EXEMPTIONS and name in own)
    }
    names = (*_PROXIES, *map(str.lower, _PROXIES), "npm_config_proxy", "npm_config_https_proxy")
    return kept | dict.fromkeys(names, url) | {"NODE_USE_ENV_PROXY": "1"}


@contextlib.contextmanager
def trusting(authority: bytes, variables: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Variables that name files with `authority`, and with all that `variables` made trusted."""
    machine = [ssl.get_default_verify_paths().openssl_cafile, _SYSTEM_BUNDLE]
    # The daemon's own folders, and its TMPDIR, may be closed to the server's user.
    with tempfile.TemporaryDirectory(prefix="paddock-trust-", dir="/tmp") as folder:
        settings: dict[str, str] = {}
        for file_name, names, roots in (("all", _BUNDLES, machine), ("extra", _ADDITIONS, [])):
            path = Path(folder, f"{file_name}.pem")
            named = [variables[name] for name in names if name in variables]
            path.write_bytes(b"\n".join([*_certificates([*roots, *named]), authority]))
            path.chmod(0o644)
            settings |= dict.fromkeys(names, str(path))
        os.chmod(folder, 0o755)
        # systemd-tmpfiles leaves a locked folder alone, however old it is.
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield settings
        finally:
            os.close(lock)


def _certificates(paths: Iterable[str]) -> list[bytes]:
    """Nothing else is copied, since anyone can read the copy, and such a file may hold a key."""
    found: list[bytes] = []
    for path in filter(os.path.isfile, dict.fromkeys(map(os.path.realpath, paths))):
        with contextlib.suppress(OSError):
            found += _CERTIFICATE.findall(Path(path).read_bytes())
    return list(dict.fromkeys(found))
