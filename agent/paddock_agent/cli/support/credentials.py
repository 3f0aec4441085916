"""The options that give secrets, and the reading of each SOURCE."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import click

from paddock_agent.cli.support import stdin
from paddock_agent.cli.support.invocation import Failure
from paddock_agent.cli.support.options import option_group
from paddock_agent.frontend.draft import material_from
from paddock_agent.frontend.text import safe
from paddock_protocol.credentials import clean_secret
from paddock_protocol.servers import Material, MaterialNames
from paddock_protocol.validation import HEADER_NAME

SOURCES: Final = (
    "A secret is never an argument. SOURCE is env:VARIABLE, file:PATH, or - to be asked at a "
    "terminal and otherwise to read a line (or a whole PEM key) of standard input. With no "
    "SOURCE, --env takes the variable of that name if it is set; else it is -. A secret "
    "loses a BOM and the white space at either end, and CRLF becomes LF."
)

_SOURCE: Final = re.compile(r"-|(env|file):.+", re.DOTALL)

secret_options: Final = option_group(
    click.option("-e", "--env", multiple=True, metavar="NAME[=SOURCE]", help="A secret variable."),
    click.option(
        "-H", "--header", multiple=True, metavar="NAME[=SOURCE]", help="A header to send."
    ),
    click.option("--bearer", metavar="SOURCE", help="A token for the Authorization header."),
    click.option(
        "--client-secret",
        "--private-key",
        "client_secret",
        metavar="SOURCE",
        help="An OAuth client's secret, or its private key in PEM.",
    ),
)


def read_material(options: Mapping[str, Any]) -> Material:
    """Read the secrets that `secret_options` name. All options are checked before any prompt."""
    variables = dict(_name_and_source("--env", given) for given in options["env"])
    headers = dict(_name_and_source("--header", given) for given in options["header"])
    bearer, client_secret = options["bearer"], options["client_secret"]
    for option, source in (("--bearer", bearer), ("--client-secret", client_secret)):
        if source is not None and not _SOURCE.fullmatch(source):
            raise _not_a_source(option, "SOURCE")
    variables = {name: _read(name, source) for name, source in variables.items()}
    headers = {name: _read(name, source) for name, source in headers.items()}
    if bearer:
        headers["Authorization"] = "Bearer " + _read("the bearer token", bearer)
    secret = client_secret and _read("the client secret", client_secret)
    return Material(headers or None, variables or None, secret)


def read_missing(names: MaterialNames, missing: Sequence[str]) -> Material:
    """Read each missing secret as if it had been named in an option without a SOURCE."""
    sources = {name: _default_source(name) if name in names.env else "-" for name in missing}
    return material_from(names, {name: _read(name, source) for name, source in sources.items()})


def _default_source(variable: str) -> str:
    return f"env:{variable}" if variable in os.environ else "-"


def _name_and_source(option: str, given: str) -> tuple[str, str]:
    name, equals, source = given.partition("=")
    if not equals:
        source = _default_source(name) if option == "--env" else "-"
    if not (HEADER_NAME.fullmatch(name) and _SOURCE.fullmatch(source)):
        raise _not_a_source(option, "NAME or NAME=SOURCE")
    return name, source


def _not_a_source(option: str, form: str) -> click.UsageError:
    return click.UsageError(
        f"{option} takes {form}, where SOURCE is env:VARIABLE, file:PATH or -. "
        "A secret in an argument would show in `ps` and in the shell's history."
        + (" For a variable that is no secret, use --set." if option == "--env" else "")
    )


def _read(label: str, source: str) -> str:
    kind, _, where = source.partition(":")
    if kind == "env":
        text, problem = os.environ.get(where, ""), f"the variable {where} is unset or empty"
    elif kind == "file":
        text, problem = _file_text(label, where), f"{where} is empty"
    else:
        text, problem = stdin.read_secret(safe(f"Value of {label}")), "standard input gave nothing"
    if secret := clean_secret(text):
        return secret
    raise Failure(f"cannot read {label}: {problem}; give it as env:VARIABLE, file:PATH or -")


def _file_text(label: str, path: str) -> str:
    try:
        return Path(os.path.expanduser(path)).read_text(encoding="utf-8")
    except OSError as error:
        raise Failure(f"cannot read {label} from {path}: {error.strerror}") from None
    except UnicodeError:
        raise Failure(f"cannot read {label} from {path}: it is not UTF-8 text") from None
