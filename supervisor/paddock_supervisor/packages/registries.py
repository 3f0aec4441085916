"""The settings that tell npm and uv which registry to use, and how to log in to it."""

import netrc
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Final

import msgspec

from paddock_protocol.inherited import without_url_credentials

NPM_PREFIX: Final = "npm_config_"
NPM_LOGIN: Final = re.compile(r"(//.*:)?(_auth|_authToken|_password|username)", re.IGNORECASE)
NPM_REGISTRY: Final = re.compile(r"(@.+:)?registry")
UV_CONFIG: Final = ".config/uv/uv.toml"
UV_REGISTRY: Final = re.compile(r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX(_.+)?|NO_INDEX|FIND_LINKS)")

_PUBLIC_NPM: Final = "https://registry.npmjs.org"
_PATHS: Final = ("prefix", "cafile")
# The real paths of the shims of Volta, mise and asdf, which look for their tools in the HOME.
_SHIM: Final = re.compile(r".*(/volta-shim|/mise|asdf/shims/\w+)")
_SECTION: Final = re.compile(r"\[[^]]*\]\s*")
_REFERENCE: Final = re.compile(r"\$\{(\w+)\??\}")


def npm_settings(npmrc: str, variables: Mapping[str, str]) -> dict[str, str]:
    """What npm makes of a configuration file and of its environment, which takes precedence."""

    def read(written: str) -> str:
        return _REFERENCE.sub(lambda match: variables.get(match[1], ""), _ini_text(written.strip()))

    settings: dict[str, str] = {}
    # npm ignores the settings of a [section]. A key without a value means true.
    for line in takewhile(lambda line: not _SECTION.fullmatch(line), npmrc.splitlines()):
        written, has_value, rest = line.partition("=")
        key, value = read(written), read(rest) if has_value else "true"
        if (list_key := key.removesuffix("[]")) != key and list_key in settings:
            # In a variable, a blank line separates the items of a list.
            settings[list_key] += f"\n\n{value}"
        elif key:
            settings[list_key] = value
    for name, value in variables.items():
        if value and name.lower().startswith(NPM_PREFIX):
            key = name[len(NPM_PREFIX) :]
            settings[key if key.startswith("//") else re.sub("(?!^)_", "-", key).lower()] = value
    return settings


def daemons_npm_settings() -> dict[str, str]:
    """The installer cannot read these files itself, since they may hold a login."""
    personal = _read(npm_settings("", os.environ).get("userconfig") or "~/.npmrc")
    settings = npm_settings(personal, os.environ)
    node = Path(shutil.which("node") or "/usr/bin/node").resolve()
    prefix = settings.get("prefix") or node.parent.parent
    shared = _read(settings.get("globalconfig") or f"{prefix}/etc/npmrc")
    settings = {"registry": _PUBLIC_NPM} | npm_settings(shared, os.environ) | settings
    return settings | {k: os.path.expanduser(settings[k]) for k in _PATHS if k in settings}


def registry_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """The variables that send npm to the registries in `settings`, with no login."""
    return {
        NPM_PREFIX + key: without_url_credentials(value)
        for key, value in settings.items()
        if NPM_REGISTRY.fullmatch(key) and (key, value) != ("registry", _PUBLIC_NPM)
    }


def daemons_uv_config() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return _read(os.environ.get("UV_CONFIG_FILE") or f"{folder}/uv/uv.toml")


def daemons_netrc(uv_settings: str) -> str:
    """The entries of the daemon's .netrc for the hosts that uv's settings name, and no others."""
    try:
        hosts = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return ""
    named = re.findall(r"://(?:[^/@\s]*@)?([\w.-]+)", uv_settings)
    return "".join(
        f"machine {host} login {_quoted(login)} password {_quoted(password)}\n"
        for host, (login, _, password) in hosts.items()
        if host in named
    )


def why_offline() -> dict[str, str]:
    """The cause, for each ecosystem in which the daemon is told to stay offline."""
    settings = {
        "npm": ("npm_config_offline", daemons_npm_settings().get("offline", "")),
        "pypi": ("UV_OFFLINE", os.environ.get("UV_OFFLINE", "")),
    }
    return {
        ecosystem: f"the daemon has {name} set, so it installs nothing"
        for ecosystem, (name, value) in settings.items()
        if value.lower() not in ("", "0", "false")
    }


def why_cannot_lock() -> dict[str, str]:
    """The cause, for each ecosystem in which it is known beforehand that nothing can be locked."""
    launchers = {"npm": shutil.which("npx"), "pypi": shutil.which("uvx")}
    return {
        ecosystem: f"{path} is a version manager's shim, which works only in its user's HOME"
        for ecosystem, path in launchers.items()
        if path and _SHIM.fullmatch(os.path.realpath(path))
    } | why_offline()


def clean_text(text: str) -> str:
    """A file's text without a byte order mark or Windows' line ends, which npm and uv ignore."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _ini_text(written: str) -> str:
    """A key or a value of an .npmrc, without its quotes, its escapes and any comment."""
    if not re.fullmatch(r"""(["']).*\1""", written):
        return re.sub(r"\\([\\;#])|[;#].*", r"\1", written).strip()
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(written, type=str)
    return written[1:-1]


def _quoted(word: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word) + '"'


def _read(path: str) -> str:
    with suppress(OSError):
        return clean_text(Path(os.path.expanduser(path)).read_bytes().decode(errors="replace"))
    return ""
