"""Compares the keys in a harness's entry with those that the daemon has stored.

The daemon answers this in a dry run, which takes control access. With harness access alone nothing
can be compared, since any answer would let the agent test guesses of a key.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from paddock_agent.client import Client, PaddockError
from paddock_agent.harnesses.formats.files import acting_as_invoker
from paddock_protocol.config import ServerConfig
from paddock_protocol.servers import CLIENT_SECRET


def differing_keys(runtime_dir: str, server: str, keys: Mapping[str, str]) -> list[str] | None:
    """The names of the keys that the server does not hold, or None if the daemon does not say."""
    try:
        with acting_as_invoker(), Client(runtime_dir, retry_seconds=0) as client:
            config = client.get_config(server)
            return [name for name, value in keys.items() if not _holds(client, config, name, value)]
    except PaddockError:
        return None


def _holds(client: Client, config: ServerConfig, name: str, value: str) -> bool:
    names = config.material_names
    material: dict[str, Any]
    if name in names.env:
        material = {"env": {name: value}}
    elif name.lower() in map(str.lower, names.headers):
        material = {"headers": {name: value}}
    elif name == CLIENT_SECRET and names.client_secret:
        material = {CLIENT_SECRET: value}
    else:
        words = (config.url or "", unquote(config.url or ""), *(config.args or ()))
        return (config.settings.env or {}).get(name) == value or any(value in w for w in words)
    preview = client.preview_patch(config.id, {"material": material})
    return all(each.code != "credentials_replaced" for each in preview.consequences)
