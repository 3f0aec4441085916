"""The sandbox's network policy, as its environment variables state it: proxies and CAs."""

import functools
import ipaddress
import logging
import os
import re
import ssl
from typing import Final
from urllib.request import getproxies_environment

import httpx

_BUNDLE_VARIABLES: Final = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)
_HOST_AND_PORT: Final = re.compile(r"(\[.*\]|[^:]*):(\d+)")

_log: Final = logging.getLogger(__name__)


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's store, SSL_CERT_DIR, and the bundles that the variables name."""
    context = ssl.create_default_context()
    # As curl does, on every Python. From 3.13 on, the default refuses a CA that lacks
    # `keyUsage`, which is what a plain `openssl req -x509` makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    for path in {os.environ.get(variable) for variable in _BUNDLE_VARIABLES} - {None, ""}:
        try:
            context.load_verify_locations(path)
        except OSError as error:
            _log.warning("cannot read the CA bundle %s: %s", path, error.strerror)
    return context


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """The proxy to go through. One that is unusable fails the request; it is never skipped."""
    variables = getproxies_environment()
    scheme = url.scheme if url.scheme in variables else "all"
    address = variables.get(scheme, "").strip()
    exemptions = variables.get("no", "").lower().replace(",", " ").split()
    if not address or any(_exempts(entry, url) for entry in exemptions):
        return None
    try:
        proxy_url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        proxy_url = httpx.URL()
    if proxy_url.scheme not in ("http", "https") or not proxy_url.host:
        raise httpx.ProxyError(f"{scheme.upper()}_PROXY must be an http:// or https:// URL")
    return httpx.Proxy(
        proxy_url, ssl_context=tls_context() if proxy_url.scheme == "https" else None
    )


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether a NO_PROXY entry covers the URL. httpx's own reading raises on IPv6 ranges."""
    if with_port := _HOST_AND_PORT.fullmatch(entry):
        entry = with_port[1]
        if int(with_port[2]) != (url.port or (443 if url.scheme == "https" else 80)):
            return False
    try:
        network = ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False)
    except ValueError:
        return entry == "*" or f".{url.host}".endswith(f".{entry.lstrip('*.')}")
    try:
        return ipaddress.ip_address(url.host) in network
    except ValueError:
        return False
