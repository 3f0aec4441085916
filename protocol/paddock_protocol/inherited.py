"""The variables for the locale, proxies, certificates and registries, which a daemon passes on."""

import re
from collections.abc import Mapping
from typing import Final

from paddock_protocol.credentials import holds_credential

CERTIFICATES: Final = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PIP_CERT", "npm_config_cafile"),
)
PROXY: Final = re.compile(r"(?i:(https?|all)_proxy)")
GENERAL: Final = re.compile(
    rf"PATH|LANG|LANGUAGE|LC_.*|TZ|{PROXY.pattern}|(?i:no_proxy)|NODE_USE_ENV_PROXY|"
    + "|".join(CERTIFICATES)
)

# In a URL, whatever stands before the host or in the query is taken for a credential. People paste
# passwords that hold a slash, so a colon goes with the last @ unless it comes before a port.
_URL_CREDENTIALS: Final = re.compile(r"(?<=://)([^/\s:\[]*:(?![0-9]+/)\S*|[^/\s]*)@|\?\S*=\S*")


class PackageManager:
    """Patterns for its programs, and for the variables that hold its settings and its logins."""

    def __init__(self, programs: str, settings: str, logins: str) -> None:
        self.programs = re.compile(programs)
        self.settings = re.compile(settings)
        self.logins = re.compile(logins)


MANAGERS: Final = (
    PackageManager(
        r"np[mx]|pnp[mx]|yarn|bunx?",
        r"(?i)npm_config_((@.+:)?registry|offline|prefer[_-](offline|online)|strict[_-]ssl|ca|"
        r"cafile|(https[_-]|no)?proxy)",
        r"(?i)npm_config_(//.*:)?(_auth|_authtoken|_password|username)",
    ),
    PackageManager(
        r"uvx?",
        r"UV_(INDEX|DEFAULT_INDEX|(EXTRA_)?INDEX_URL|INDEX_STRATEGY|FIND_LINKS|OFFLINE|"
        r"NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|PYTHON_DOWNLOADS|PYTHON_INSTALL_MIRROR)",
        r"UV_INDEX_.+_(USERNAME|PASSWORD)",
    ),
    PackageManager(
        r"pip[0-9.]*|pipx",
        r"PIP_((EXTRA_)?INDEX_URL|NO_INDEX|FIND_LINKS|TRUSTED_HOST|PROXY)",
        r"(?!)",
    ),
)


def settings_in(variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The settings among `variables` without credentials, and the names of those that had one."""
    settings = {
        name: _without_credentials(name, value)
        for name, value in variables.items()
        if GENERAL.fullmatch(name) or any(each.settings.fullmatch(name) for each in MANAGERS)
    }
    logins = [name for name in variables for each in MANAGERS if each.logins.fullmatch(name)]
    return settings, [name for name in settings if settings[name] != variables[name]] + logins


def _without_credentials(name: str, value: str) -> str:
    if "://" not in value:
        return value.rpartition("@")[2] if name.lower().endswith("proxy") else value
    url = without_url_credentials(value)
    # Some registries have a token in the path. The host stays, or the public one would be used.
    return re.sub(r"(://[^/\s]*)\S*", r"\1", url) if holds_credential(name, url) else url


def without_url_credentials(text: str) -> str:
    return _URL_CREDENTIALS.sub("", text)
