"""The settings that tell npm and uv which registry to use, and how to log in to it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

NPM_PREFIX: Final = "npm_config_"
NPM_LOGIN: Final = re.compile(r"(//.*:)?(_auth|_authToken|_password|username)", re.IGNORECASE)
NPM_REGISTRY: Final = re.compile(r"(@.+:)?registry")
UV_CONFIG: Final = ".config/uv/uv.toml"
UV_REGISTRY: Final = re.compile(r"UV_(DEFAULT_INDEX|(EXTRA_)?INDEX(_.+)?|NO_INDEX|FIND_LINKS)")

_PUBLIC_NPM: Final = "https://registry.npmjs.org"
_REFERENCE: Final = re.compile(r"\$\{(\w+)\??\}")


def npm_settings(npmrc: str, variables: Mapping[str, str]) -> dict[str, str]:
    """What npm makes of a configuration file and of its environment, which takes precedence."""
    settings = {}
    for line in npmrc.removeprefix("\ufeff").splitlines():
        filled = _REFERENCE.sub(lambda match: variables.get(match[1], ""), line)
        key, _, value = (part.strip() for part in filled.partition("="))
        if key and key[0] not in "#;[":
            settings[key] = re.split(r"\s[#;]", value)[0].strip().strip("\"'")
    for name, value in variables.items():
        if value and name.lower().startswith(NPM_PREFIX):
            key = name[len(NPM_PREFIX) :]
            settings[key if key.startswith("//") else re.sub("(?!^)_", "-", key).lower()] = value
    return settings


def daemons_npm_settings() -> dict[str, str]:
    named = npm_settings("", os.environ).get("userconfig")
    return {"registry": _PUBLIC_NPM} | npm_settings(_read(named or "~/.npmrc"), os.environ)


def daemons_uv_config() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return _read(os.environ.get("UV_CONFIG_FILE") or f"{folder}/uv/uv.toml")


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


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(os.path.expanduser(path)).read_text(errors="replace")
    return ""
