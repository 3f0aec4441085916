"""Which of the daemon's variables a command gets."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final
from urllib.parse import urlsplit

from paddock_protocol.inherited import (
    CERTIFICATES,
    GENERAL,
    MANAGERS,
    PROXY,
    PackageManager,
    without_url_credentials,
)
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import matches_any

from .account import Account
from .failure import CannotStart
from .keeper import TEMPORARY

_DEFAULT_PATH: Final = "/usr/local/bin:/usr/bin:/bin"

# The daemon's own settings. A --pass-env pattern such as * does not match them.
_DAEMONS_OWN: Final = re.compile(r"(PADDOCK|LISTEN|WATCHDOG)_.*|NOTIFY_SOCKET")

# These decide what code runs. With one cache for all, any server could edit another's package.
_SHARED_CODE: Final = re.compile(
    r"(?i)(npm_config_)?node[_-]options|npm_config_(cache|prefix|store_dir)|UV_TOOL_DIR|"
    r"NODE_COMPILE_CACHE|PYTHONPYCACHEPREFIX|XDG_(CACHE|DATA)_HOME|(?!.*_NO_).*_CACHE_(DIR|FOLDER)"
)

_WRAPPERS: Final = re.compile(r"env|(ba|da|z)?sh|python[0-9.]*|timeout|nice")


def variables_for(
    account: Account, argv: Sequence[str], own: Mapping[str, str], passed: Sequence[str]
) -> dict[str, str]:
    """A command's whole environment. `own` are the server's variables; `passed` is --pass-env."""
    variables = {"PATH": _DEFAULT_PATH}
    withheld: dict[PackageManager, list[str]] = {}
    for name, value in os.environ.items():
        if name in own or (account.has_own_home and _SHARED_CODE.fullmatch(name)):
            continue
        if GENERAL.fullmatch(name) or _is_passed(name, passed):
            variables[name] = value
            continue
        for manager in MANAGERS:
            if manager.settings.fullmatch(name):
                # The URL is passed without its password, so the private registry refuses. With no
                # URL at all, a package manager that a script starts would use the public registry.
                variables[name] = without_url_credentials(value)
            elif not manager.logins.fullmatch(name):
                continue
            if value != variables.get(name, ""):
                withheld.setdefault(manager, []).append(name)
    for manager, names in withheld.items():
        _refuse_if_started_by(manager, argv, sorted(names))

    variables |= {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    if account.has_own_home:
        # In a shared /tmp, others could read its files, or plant code that npm loads from there.
        variables["TMPDIR"] = f"{account.home}/{TEMPORARY}"
    variables |= own
    return variables | node_proxy_settings(variables)


def node_proxy_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that make Node use the proxies that `variables` name, if they name any.

    axios reads the proxy variables too, and addresses its request to the proxy. Node would send
    that request through the proxy once more, unless the proxy itself is in NO_PROXY.
    """
    urls = [value for name, value in variables.items() if value and PROXY.fullmatch(name)]
    if not urls or variables.get("NODE_USE_ENV_PROXY", "1") != "1":
        return {}
    proxies = []
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            # httpx fails on a NO_PROXY that has an IPv6 address with a port.
            if parts.hostname and ":" not in parts.hostname:
                port = parts.port or (443 if parts.scheme == "https" else 80)
                proxies.append(f"{parts.hostname}:{port}")
    settings = {"NODE_USE_ENV_PROXY": "1"}
    for name in [each for each in ("NO_PROXY", "no_proxy") if variables.get(each)] or ["NO_PROXY"]:
        if proxies and (listed := variables.get(name, "")) != "*":
            settings[name] = ",".join(dict.fromkeys(filter(None, [*listed.split(","), *proxies])))
    return settings


def general_variables() -> dict[str, str]:
    """The daemon's PATH, locale, proxies and certificates, which every command gets."""
    general = {name: value for name, value in os.environ.items() if GENERAL.fullmatch(name)}
    return {"PATH": _DEFAULT_PATH, **general}


def files_named_by(variables: Mapping[str, str]) -> list[str]:
    """The certificates and wheels that a server is pointed to, and so must be able to read."""
    names = (*CERTIFICATES, "UV_FIND_LINKS", "PIP_FIND_LINKS")
    return [variables[name] for name in names if os.path.isabs(variables.get(name, ""))]


def _is_passed(name: str, patterns: Sequence[str]) -> bool:
    if _DAEMONS_OWN.fullmatch(name):
        return name in patterns
    return matches_any(name, patterns)


def _refuse_if_started_by(manager: PackageManager, argv: Sequence[str], names: list[str]) -> None:
    for program in filter(manager.programs.fullmatch, _programs(argv)):
        raise CannotStart(
            f"{program} needs the registry credential in the daemon's {', '.join(names)}, which "
            "no server gets by default",
            Remedy("pass_env", values=tuple(names)),
        )


def _programs(argv: Sequence[str]) -> Iterable[str]:
    """The command's name. For a wrapper such as `sh` or `env`, each word that could be one."""
    wraps = _WRAPPERS.fullmatch(os.path.basename(argv[0]))
    words = re.split(r"[\s;&|()'\"]+", " ".join(argv)) if wraps else argv[:1]
    return map(os.path.basename, words)
