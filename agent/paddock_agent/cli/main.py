"""The entry point. A command's module is loaded only when it runs, so `serve` stays small."""

import functools
import gc
import importlib
import io
import os
import sys
from typing import TYPE_CHECKING, Final

import click

from paddock_protocol import __version__

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

SECTIONS: Final = {
    "Look": {
        "list": "cli.commands.list_show:list_",
        "show": "cli.commands.list_show:show",
        "status": "cli.commands.status:status",
        "doctor": "cli.commands.doctor:doctor",
        "tui": "cli.commands.tui:tui",
        "events": "cli.commands.events_logs:events",
        "logs": "cli.commands.events_logs:logs",
    },
    "Change": {
        "add": "cli.commands.add_edit:add",
        "edit": "cli.commands.add_edit:edit",
        "enable": "cli.commands.access:enable",
        "disable": "cli.commands.access:disable",
        "allow": "cli.commands.access:allow",
        "deny": "cli.commands.access:deny",
        "secure": "cli.commands.secure:secure",
        "confine": "cli.commands.confine:confine",
        "upgrade": "cli.commands.upgrade:upgrade",
        "remove": "cli.commands.add_edit:remove",
        "rotate": "cli.commands.credentials:rotate",
        "login": "cli.commands.credentials:login",
        "logout": "cli.commands.credentials:logout",
    },
    "Govern calls": {
        "rules": "cli.commands.rules:rules",
        "approvals": "cli.commands.calls:approvals",
        "approve": "cli.commands.calls:approve",
        "reject": "cli.commands.calls:reject",
        "marks": "cli.commands.calls:marks",
        "calls": "cli.commands.calls:calls",
        "cancel": "cli.commands.calls:cancel",
    },
    "Try": {
        "check": "cli.commands.check_tools:check",
        "tools": "cli.commands.check_tools:tools",
        "call": "cli.commands.call:call",
    },
    "Intervene": {
        "restart": "cli.commands.intervene:restart",
        "suspend": "cli.commands.intervene:suspend",
        "resume": "cli.commands.intervene:resume",
        "pins": "cli.commands.pins:pins",
        "release": "cli.commands.intervene:release",
    },
    "Serve a fleet": {
        "tokens": "cli.commands.tokens:tokens",
        "baseline": "cli.commands.baseline:baseline",
        "dial-stdio": "cli.commands.dial_stdio:dial_stdio",
    },
    "Move configuration": {
        "import": "cli.commands.import_:import_",
        "export": "cli.commands.export_apply:export",
        "apply": "cli.commands.export_apply:apply",
        "harness": "cli.commands.harness:harness",
    },
    "Run": {
        "serve": "daemon.command:serve",
        "autostart": "cli.commands.autostart:autostart",
        "prepare": "cli.commands.prepare:prepare",
        "run": "cli.commands.run:run",
        "shell": "cli.commands.interactive:shell",
        "completion": "cli.commands.interactive:completion",
    },
}
_COMMANDS: Final = {name: place for part in SECTIONS.values() for name, place in part.items()}

_EXAMPLES: Final = """\b
Examples:
  paddock add time -- uvx mcp-server-time
  paddock check time
  paddock call time get_current_time timezone=UTC
  paddock COMMAND --help
"""


@functools.cache
def _load(name: str) -> click.Command:
    # What a command loads lasts as long as the process, so searching it for garbage is wasted.
    gc.disable()
    module, _, function = f"paddock_agent.{_COMMANDS[name]}".partition(":")
    try:
        command: click.Command = getattr(importlib.import_module(module), function)
    finally:
        gc.freeze()
        gc.enable()
    return command


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Pass the options that come before the command's name on to the command."""
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            raise click.NoSuchCommand(args[0], possibilities=_COMMANDS, ctx=ctx)
        name, command, rest = super().resolve_command(ctx, args)
        shared = ["--json"] if ctx.params["as_json"] else []
        if runtime_dir := ctx.params["runtime_dir"]:
            shared += ["--runtime-dir", runtime_dir]
        return name, command, [*shared, *rest]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from paddock_agent.cli.support.summaries import SUMMARIES

        width = max(map(len, _COMMANDS))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), SUMMARIES[name]) for name in names])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from paddock_agent.cli.support.summaries import SUMMARIES

        outlines = [click.Command(name, help=summary) for name, summary in SUMMARIES.items()]
        outline = click.Group(commands=outlines, params=self.params)
        return outline.shell_complete(ctx, incomplete)


@click.group(
    cls=_LazyGroup,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--runtime-dir",
    type=click.Path(readable=False),
    metavar="DIR",
    help="The daemon's runtime directory.  [env: PADDOCK_RUNTIME_DIR]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
@click.version_option(__version__, prog_name="paddock", message="%(prog)s %(version)s")
def paddock(runtime_dir: str | None, as_json: bool) -> None:
    """Supervise the MCP servers of an agent sandbox.

    SERVER is a name or an id. `tools`, `call` and `harness` need harness access; the other commands
    that ask the daemon, and `tools --all`, need control access, which is enough for `tools` too.

    --runtime-dir and --json go before or after the command. The runtime directory is
    PADDOCK_RUNTIME_DIR, else your own daemon's, else /run/paddock. --json prints the API's data, or
    null; a failure is then the API's error envelope on standard error, with the code command_failed
    if it is the command's own.

    The exit status is 0 for success, 2 for bad usage, and 130 after Ctrl-C. It is 1 for any
    failure, including a failed check, a denied call and a tool's error.

    In a pipe, each row of a table is one whole line. NO_COLOR turns colour off. Control characters
    in a server's text are spelled out, except with --json.
    """


def main() -> None:
    # Python sets this to None if the caller closed it, as `<&-` does.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    paddock(prog_name="paddock")
