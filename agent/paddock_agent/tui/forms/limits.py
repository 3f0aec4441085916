"""Editing a server's confinement."""

import shlex

import msgspec

from paddock_agent.frontend.draft import patch_between
from paddock_agent.tui.parts.changing import ConfigForm
from paddock_agent.tui.parts.form import NO_YES, Choice, Row, TextBox, as_words
from paddock_protocol.config import ServerConfig
from paddock_protocol.confinement import FileLimits


class LimitsForm(ConfigForm):
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        limits = config.confinement
        self._original = msgspec.to_builtins(limits)
        files = limits.files or FileLimits()
        hosts = limits.network.allow if limits.network else []
        rows = {
            "files": Row(
                "Limit files",
                Choice(NO_YES, bool(limits.files)),
                hint="It keeps the system's folders, its own program, and a private HOME.",
            ),
            "read": Row("  It reads", TextBox(shlex.join(files.read), "such as /data /docs")),
            "write": Row("  It writes", TextBox(shlex.join(files.write), "such as ${project}")),
            "hide": Row(
                "  Hidden",
                TextBox(shlex.join(files.hide), "such as ${project}/.env"),
                hint="Paths inside those, which it can neither read nor write.",
            ),
            "network": Row("Limit network", Choice(NO_YES, bool(limits.network))),
            "hosts": Row(
                "  It reaches",
                TextBox(" ".join(hosts), "such as api.github.com *.example.com"),
                hint="Ports 80 and 443, unless you write HOST:PORT. With none, it has no network.",
            ),
            "broker": Row(
                "Brokered keys",
                TextBox(as_words(limits.broker or {}), "such as GITHUB_TOKEN=api.github.com"),
                hint="The server gets a stand-in, and only that host gets the real secret.",
            ),
            "memoryMiB": Row("Memory in MiB", TextBox(str(limits.memory_mib or ""), "no limit")),
            "processes": Row("Processes", TextBox(str(limits.processes or ""), "no limit")),
        }
        super().__init__(f"Confine {config.name}", rows)

    def update_rows(self) -> None:
        for key in FileLimits.__struct_fields__:
            self.rows[key].display = self.is_on("files")
        self.rows["hosts"].display = self.is_on("network")

    async def save(self) -> str | None:
        files = {key: self.words(key) for key in FileLimits.__struct_fields__ if self.typed(key)}
        broker = self.groups("broker", "NAME=HOST")
        chosen = self.config.confinement.stand_ins or {}
        parts = {
            "files": files if self.is_on("files") else None,
            "network": {"allow": self.words("hosts")} if self.is_on("network") else None,
            "broker": broker or None,
            "standIns": {name: chosen[name] for name in chosen if name in broker} or None,
            "memoryMiB": self.number("memoryMiB"),
            "processes": self.number("processes"),
        }
        typed = {key: value for key, value in parts.items() if value is not None}
        # The patch names only the fields that were edited, so it keeps another person's changes.
        patch = {"confinement": patch_between(self._original, typed)}
        return await self.send(patch, f"Saved the limits of {self.config.name}.")
