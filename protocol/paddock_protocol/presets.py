"""What is known about popular packages. `presets.json` has the facts, and a test shows each one."""

import functools
from pathlib import Path

import msgspec

from paddock_protocol.shapes import ClosedShape


class Preset(ClosedShape, frozen=True, kw_only=True):
    """The facts about one package."""

    title: str
    # The command as the package's README writes it, and the secret variables that it needs.
    command: list[str]
    variables: list[str] = []
    # The plain variables that it needs, each with an example of a value.
    examples: dict[str, str] = {}
    # Variables that name a file which the server writes, each with the file that it uses when the
    # variable is not set. That path is inside the package's own folder, and the server takes a
    # relative value of the variable as a path beside it.
    data_files: dict[str, str] = {}
    # Folders under site-packages in which it runs `npm install` at first use, if npm is on its
    # PATH. That would fail in the read-only store, so each has its packages listed here.
    npm_folders: dict[str, list[str]] = {}
    # What it reads in the user's HOME without being told to, as in `~/.aws/config`.
    reads: list[str] = []
    # The hosts that it needs besides the URLs in its configuration. None means they are not known.
    hosts: list[str] | None = None
    # The variable that holds a URL to use in place of those hosts.
    url_variable: str | None = None
    # Options with which it needs other hosts, which cannot be known.
    open_with: list[str] = []
    # The variables and options whose values it sends to those hosts as they are, so that a
    # stand-in can take their place.
    keys: list[str] = []
    # What its user should know about the limit on its hosts.
    note: str | None = None


@functools.cache
def presets() -> dict[str, Preset]:
    """All presets, by `npm:NAME` or `pypi:NAME`. The file is read at the first call."""
    data = Path(__file__).with_suffix(".json").read_bytes()
    return msgspec.json.decode(data, type=dict[str, Preset])


def preset_for(ecosystem: str, name: str) -> Preset | None:
    """A name from PyPI must be in its normalized form, as in `mcp-server-git`."""
    return presets().get(f"{ecosystem}:{name}")
