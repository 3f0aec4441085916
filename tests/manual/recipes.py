"""docs/recipes.md: how to add each server that has a preset, and what `secure` does for it."""

import shlex

from paddock_protocol.presets import presets
from tests.manual.markdown import GENERATED, document, table

INTRODUCTION = """\
Paddock has a preset for each of these servers, and its tests run each one, secured, against a mock
of its API. `--env` takes a key from your variable of that name, or else asks for it.

[`paddock secure`](confinement.md#secure-a-set-up) locks the package, pins its tools, and limits
its files to the project and the paths in its arguments. The tables give the rest. A server that you
have [imported](harnesses.md) gets the same, so you need not add it again."""


def page():
    recipes = sorted(presets().values(), key=lambda preset: preset.title.lower())
    blocks = (block for preset in recipes for block in _recipe(preset))
    return document(GENERATED, "# Recipes", INTRODUCTION, *blocks)


def add_arguments(preset):
    """The arguments of `paddock` that add this server."""
    secrets = (word for name in preset.variables for word in ("--env", name))
    plain = (
        word for name, value in preset.examples.items() for word in ("--set", f"{name}={value}")
    )
    return ["add", preset.title.lower(), *secrets, *plain, "--", *preset.command]


def _recipe(preset):
    yield f"## {preset.title}"
    add = shlex.join(["paddock", *add_arguments(preset)])
    yield f"```sh\n{add}\npaddock secure {preset.title.lower()}\n```"
    rows = {
        "Network": _network(preset),
        "Brokered": _listed(preset.keys),
        "Also reads": preset.reads and f"{_listed(preset.reads)}, unless it is given a key",
        "Data": preset.data_files and f"in its own HOME, or at {_listed(preset.data_files)}",
    }
    keys = _listed(preset.variables) or "none"
    yield table(["Keys", keys], [(name, text) for name, text in rows.items() if text])
    yield preset.note


def _network(preset):
    hosts = "any public host" if preset.hosts == ["*"] else _listed(preset.hosts)
    if preset.url_variable:
        return f"{hosts}, or the host of `{preset.url_variable}` if you `--set` that"
    if preset.open_with:
        return f"{hosts}; not limited with {_listed(preset.open_with)}"
    return hosts or ("the host in its URL" if "://" in preset.command[-1] else "none")


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)
