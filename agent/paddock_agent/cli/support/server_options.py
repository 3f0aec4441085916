"""The options that `add` and `edit` share, and the `Draft` that they make."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Final

import click
import msgspec

from paddock_agent.cli.support.credentials import read_material, secret_options
from paddock_agent.cli.support.options import Decorator, option_group
from paddock_agent.frontend.draft import Draft, group_pairs, is_url
from paddock_protocol.config import MergePatch
from paddock_protocol.settings import SETTINGS, OAuthOverrides, Setting
from paddock_protocol.shapes import convert

_OVERRIDES: Final = {each.encode_name: each.name for each in msgspec.structs.fields(OAuthOverrides)}
_OVERRIDE_KEYS: Final = ", ".join(
    f"{key}.NAME" if key.endswith("Params") else key for key in _OVERRIDES
)


def _options_for(setting: Setting) -> Iterator[Decorator]:
    """The option for a setting. Its value is None or () if it is not given."""
    flag, text = setting.flag, f"{setting.help}."
    attributes: dict[str, Any] = {"metavar": setting.metavar}
    match setting.kind:
        case "switch":
            flag += f"/--no-{flag.removeprefix('--')}"
            text += f"  [default: {'on' if setting.default else 'off'}]"
        case "choice":
            attributes["type"] = click.Choice(setting.choices)
            text += f"  [default: {setting.default}]"
        case "number":
            attributes["type"] = click.IntRange(0)
        case "path":
            attributes["type"] = click.Path(readable=False)
            text += " '' resets it."
        case "list":
            attributes["multiple"] = True
            text += " Repeat it for more; together they replace the list, and '' empties it."
        case "variables":
            attributes["multiple"] = True
        case "object":
            attributes["multiple"] = True
            text += f" KEY= undoes one. Keys: {_OVERRIDE_KEYS}."
    yield click.option(flag, f"setting_{setting.name}", default=None, help=text, **attributes)
    if setting.kind == "variables":
        yield click.option("--unset", multiple=True, metavar="NAME", help="Remove such a variable.")


server_options: Final = option_group(
    click.argument("target", nargs=-1, metavar="[URL | -- COMMAND...]"),
    click.option(
        "--transport",
        type=click.Choice(["http", "sse"]),
        help="For a URL.  [default: sse if its path ends in /sse, else http]",
    ),
    secret_options,
    click.option(
        "--auth",
        type=click.Choice(["none", "headers", "oauth"]),
        help="The authentication.  [default: what the other options imply]",
    ),
    click.option("--client-id", metavar="ID", help="A registered OAuth client; '' for none."),
    click.option("--scope", multiple=True, metavar="SCOPE", help="An OAuth scope; '' for none."),
    click.option(
        "--grant",
        type=click.Choice(["authorization_code", "client_credentials"]),
        help="With client_credentials, the daemon logs in by itself, as the OAuth client.",
    ),
    *(option for setting in SETTINGS for option in _options_for(setting)),
)


class TargetCommand(click.Command):
    """Requires `--` before a command, so that the `-y` of `npx -y` is not parsed as --yes."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        advice = "Put -- before a command, and http:// or https:// before a URL."
        after_dashes = args[args.index("--") + 1 :] if "--" in args else []
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"{error.format_message()} {advice}")
        target = ctx.params["target"]
        if not (ctx.resilient_parsing or len(target) <= len(after_dashes) or is_url(target[0])):
            ctx.fail(advice)
        return rest


def draft_from(name: str | None, options: Mapping[str, Any], variables: Collection[str]) -> Draft:
    """Build the draft, which may prompt for secrets. `variables` are the server's plain ones."""
    # A patch ignores the removal of what is not there, so a misspelling would go unnoticed.
    if unknown := [each for each in options["unset"] if each not in variables]:
        known = ", ".join(variables) or "none"
        raise click.UsageError(f"{unknown[0]} is not a plain variable. The server has: {known}.")
    settings = _settings_patch(options)
    if options["grant"]:
        settings["oauth"] = settings.get("oauth", {}) | {"grant": options["grant"]}
    material = read_material(options)
    implied = "headers" if material.headers else None
    if options["client_id"] is not None or options["scope"] or options["grant"]:
        implied = "oauth"
    draft = Draft(
        name=name,
        target=options["target"],
        transport=options["transport"],
        authentication=options["auth"] or implied,
        client_id=options["client_id"],
        scopes=" ".join(options["scope"]).split() if options["scope"] else None,
        material=material,
        settings=settings,
    )
    # The daemon refuses this too. But options that contradict each other are bad usage: status 2.
    if settings.get("runAs") == "agent" and draft.has_secrets:
        raise click.UsageError("The agent could read the secrets of a server that runs as agent.")
    return draft


def _settings_patch(options: Mapping[str, Any]) -> MergePatch:
    patch: MergePatch = {}
    for setting in SETTINGS:
        given = options[f"setting_{setting.name}"]
        if setting.kind == "variables":
            pairs = group_pairs(given, f"{setting.flag} takes NAME=VALUE.")
            values = {name: each[-1] for name, each in pairs.items()}
            if values or options["unset"]:
                patch[setting.key] = dict.fromkeys(options["unset"]) | values
        elif setting.kind == "list":
            if given:
                patch[setting.key] = list(dict.fromkeys(filter(None, given))) or None
        elif setting.kind == "object":
            if given:
                patch[setting.key] = _overrides(given)
        elif setting.kind == "path" and given is not None:
            patch[setting.key] = os.path.abspath(given) if given else None
        elif given is not None:
            patch[setting.key] = given
    return patch


def _overrides(assignments: Sequence[str]) -> MergePatch:
    patch: MergePatch = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        key, dot, parameter = path.partition(".")
        if not (equals and key in _OVERRIDES and bool(dot) == key.endswith("Params")):
            raise click.UsageError(f"--oauth-override takes KEY=VALUE. Keys: {_OVERRIDE_KEYS}.")
        if dot:
            patch.setdefault(key, {})[parameter] = text or None
        elif text:
            # A lax conversion turns "false" into a boolean where the field takes one.
            typed = convert({key: text}, OAuthOverrides, strict=False)
            patch[key] = getattr(typed, _OVERRIDES[key])
        else:
            patch[key] = None
    return patch
