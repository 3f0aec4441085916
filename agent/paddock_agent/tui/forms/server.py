"""Adding and editing a server. The fields become a `Draft`, as the CLI's options do."""

import os
from typing import Any, Final

from paddock_agent.frontend import wording
from paddock_agent.frontend.default_limit import with_default_limit, with_limit_updated
from paddock_agent.frontend.draft import Draft, is_url, patch_between
from paddock_agent.frontend.errors import UsageError, about_one_server
from paddock_agent.frontend.wording import sentence
from paddock_agent.tui.parts.changing import ConfigForm, confirm_losses, summary
from paddock_agent.tui.parts.form import NO_YES, Choice, Row, TextBox
from paddock_protocol import shapes
from paddock_protocol.config import ConfiguredServer, MergePatch, ServerConfig
from paddock_protocol.servers import Material, OAuthClient
from paddock_protocol.settings import SETTINGS, Setting, Settings

# A nested object does not fit one row, so it is left to `paddock edit`.
_SETTINGS: Final = [setting for setting in SETTINGS if setting.kind != "object"]
_OAUTH_ROWS: Final = ("client_id", "client_secret", "scopes")


class _SecretRow(Row):
    def __init__(self) -> None:
        self.key = TextBox(example="NAME")
        self.key.add_class("key")
        hint = "A variable, or a remote server's header, and its value, which is never shown again."
        super().__init__("Secret", self.key, TextBox(example="value", secret=True), hint=hint)


class ServerForm(ConfigForm):
    """Only the fields that were changed are sent, so a conflict loses nobody's change."""

    def __init__(self, config: ServerConfig | None = None):
        self._is_new = config is None
        if config:
            self.config = config
        self._shown_settings = config.settings if config else Settings()
        self._secrets = [_SecretRow()]
        rows = _definition_rows(config) | {"secret": self._secrets[0]}
        for setting in _SETTINGS:
            rows[setting.key] = _setting_row(setting, setting.value_in(self._shown_settings))
        super().__init__(f"Edit {config.name}" if config else "Add a server", rows)

    @property
    def _is_remote(self) -> bool:
        return is_url(self.typed("target"))

    def update_rows(self) -> None:
        self.rows["auth"].display = self.rows["transport"].display = self._is_remote
        for setting in _SETTINGS:
            self.rows[setting.key].display = not (setting.stdio_only and self._is_remote)
        for key in _OAUTH_ROWS:
            self.rows[key].display = self.typed("auth") == "oauth"
        if self._secrets[-1].key.typed:
            self._secrets.append(_SecretRow())
            self.query_one("#fields").mount(self._secrets[-1], after=self._secrets[-2])
        for row in self._secrets:
            row.display = self.typed("auth") != "none"

    async def save(self) -> str | None:
        draft, name = self._draft(), self.typed("name")
        exposure = draft.exposure(name)
        status = await self.app.client.get_status(usage=False)
        if not self._is_new:
            patch, notes = with_limit_updated(self.config, draft.patch(self.config), status)
            done = " ".join([f"Saved {name}.", *map(sentence, notes)])
            return await self.send(patch, done, exposure)
        entry = draft.new_server()
        with about_one_server():
            preview = await self.app.client.add_servers([entry], dry_run=True)
        consequences = [*(preview.consequences or ()), *exposure]
        if not await confirm_losses(self.app, consequences):
            return None
        server, notes = with_default_limit(shapes.convert(entry, ConfiguredServer), status)
        await self.app.client.add_servers([server])
        step = "l to log in" if draft.authentication == "oauth" else "c to check it"
        return summary(
            " ".join([f"Added {name}. Press {step}.", *map(sentence, notes)]), consequences
        )

    def _draft(self) -> Draft:
        if not self.typed("target"):
            raise UsageError("Give a command or a URL.")
        target = [self.typed("target")] if self._is_remote else self.words("target")
        changed = {key: self.typed(key) for key in self.rows if self.changed(key)}
        # A new URL gets the transport that the form shows, and not the one that its path suggests.
        transport = self.typed("transport") if changed.keys() & {"target", "transport"} else ""
        return Draft(
            name=changed.get("name", "" if self._is_new else None),
            target=target if "target" in changed else (),
            transport=None if transport in ("", "auto") else transport,
            authentication=changed.get("auth"),
            client_id=changed.get("client_id"),
            scopes=changed["scopes"].split() if "scopes" in changed else None,
            material=self._material(),
            settings={each.key: self._patch_of(each) for each in _SETTINGS if each.key in changed},
        )

    def _patch_of(self, setting: Setting) -> MergePatch | list[str] | str | float | None:
        key = setting.key
        match setting.kind:
            case "switch":
                return self.is_on(key)
            case "number":
                return self.number(key)
            case "path":
                return os.path.abspath(self.typed(key)) if self.typed(key) else None
            case "list":
                return self.words(key)
            case "variables":
                typed = {name: each[-1] for name, each in self.groups(key, "NAME=VALUE").items()}
                return patch_between(setting.value_in(self._shown_settings), typed)
        return self.typed(key)

    def _material(self) -> Material:
        rows = [row for row in self._secrets if row.display and (row.key.typed or row.field.typed)]
        if not all(row.key.typed and row.field.typed for row in rows):
            raise UsageError("A secret needs both a name and a value.")
        values = {row.key.typed: row.field.typed for row in rows} or None
        if self._is_remote:
            return Material(headers=values, client_secret=self.typed("client_secret") or None)
        return Material(env=values)


def _setting_row(setting: Setting, value: Any) -> Row:
    field: Choice | TextBox
    if setting.kind in ("switch", "choice"):
        field = Choice(setting.choices or NO_YES, value)
    else:
        field = TextBox(wording.setting_value(setting, value), setting.metavar or "")
    return Row(setting.label, field, hint=f"{setting.help}.")


def _definition_rows(config: ServerConfig | None) -> dict[str, Row]:
    name, target = (config.name, wording.target(config)) if config else ("", "")
    transport = config.transport if config and config.url else "auto"
    authentication = config.authentication if config else "none"
    oauth = (config and config.oauth) or OAuthClient()
    return {
        "name": Row(
            "Name", TextBox(name, "such as git"), hint="Lower-case letters, digits, _ and -."
        ),
        "target": Row(
            "Command or URL",
            TextBox(target, "such as uvx mcp-server-git"),
            hint="A command is quoted as in a shell. A URL starts with https:// or http://.",
        ),
        "transport": Row(
            "Transport",
            Choice(("auto", "http", "sse"), transport),
            hint="auto takes sse for a path that ends in /sse, and otherwise http.",
        ),
        "auth": Row("Authentication", Choice(("none", "headers", "oauth"), authentication)),
        "client_id": Row(
            "OAuth client",
            TextBox(oauth.client_id or ""),
            hint="Leave it empty to have one registered.",
        ),
        "client_secret": Row("Client secret", TextBox(secret=True)),
        "scopes": Row(
            "Scopes",
            TextBox(" ".join(oauth.scopes or ())),
            hint="Leave it empty for the server's own.",
        ),
    }
