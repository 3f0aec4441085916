"""What every command shares: its options, its client, and how it fails."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import click
from msgspec.structs import asdict

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.client import Client, PaddockError
from paddock_agent.client.errors import reaching_daemon
from paddock_agent.frontend.errors import UsageError
from paddock_agent.frontend.text import one_line, safe
from paddock_agent.frontend.wording import did_you_mean, sentence
from paddock_protocol.config import ServerConfig
from paddock_protocol.errors import ControlError
from paddock_protocol.servers import Server
from paddock_protocol.status import ServerStatus, Status

T = TypeVar("T")

# Longer than any sensible --connect-timeout, which bounds the slow operations.
_TIMEOUT_SECONDS: Final = 600
_INTERRUPTED: Final = 130
# The options that go to the `Invocation`, and not to the command's function.
_SHARED: Final = {"runtime_dir", "as_json", "yes", "dry_run"}

# These errors may end with a program's last output, which is unreadable without its line breaks.
_QUOTE_STDERR: Final = ("mcp_unavailable", "package_failed")

# What an operator can do about an error that comes with no remedy of its own.
_ADVICE: Final = {
    "unauthorized": "check that --runtime-dir is this daemon's",
    "environment_busy": "wait, or see `paddock status` and end a lease with `paddock release`",
    "lease_not_found": "see `paddock status` for the leases",
    "mcp_revision_conflict": "it changed meanwhile, so look at it and try again",
    "mcp_server_name_taken": "choose another name, or use `paddock edit {server}`",
    "mcp_oauth_not_configured": "turn OAuth on with `paddock edit {server} --auth oauth`",
    "mcp_oauth_state_invalid": "run `paddock login {server}` again",
    "mcp_oauth_failed": "see --oauth-override in `paddock edit --help`",
    "mcp_tool_denied": "see `paddock tools {server} --all`, `paddock allow` and `paddock rules`",
    "mcp_arguments_denied": "see `paddock rules {server}`",
    "mcp_rate_limited": "see `paddock rules {server}`",
    "approval_not_found": "see `paddock approvals`",
    "call_not_found": "see `paddock calls`",
    "mcp_tool_changed": "review it with `paddock pins {server}`",
    "mcp_unavailable": "see `paddock status` and `paddock logs {server}`",
    "mcp_authentication_required": "see `paddock check {server}`",
    "mcp_server_error": "see what it offers with `paddock tools {server}`",
    "limit_exceeded": "see `paddock status` for what is in use",
    "storage_failed": "check that the state directory is writable and has room",
    "internal_error": "see the daemon's log",
}


class Failure(PaddockError):
    """A command cannot go on. The message reads "cannot X: why; what to do"."""

    def __init__(self, message: str) -> None:
        super().__init__("command_failed", message)


class Invocation:
    """One run of a command, with the options that many commands share."""

    def __init__(
        self, runtime_dir: str | None, as_json: bool, yes: bool = False, dry_run: bool = False
    ) -> None:
        self.runtime_dir = runtime.find_dir(runtime_dir)
        self.as_json = as_json
        self.yes = yes
        self.dry_run = dry_run
        self.resources = contextlib.ExitStack()

    @functools.cached_property
    def client(self) -> Client:
        # On the local socket a reply is lost only if the daemon ends, and a person wants to know.
        client = Client(self.runtime_dir, timeout=_TIMEOUT_SECONDS, retry_seconds=0)
        return self.resources.enter_context(client)

    def server(self, name_or_id: str) -> Server:
        return self._find(self.client.get_server, name_or_id)

    def config(self, name_or_id: str) -> ServerConfig:
        return self._find(self.client.get_config, name_or_id)

    def overview(self, status: Status) -> dict[str, tuple[Server, ServerConfig, ServerStatus]]:
        """All that is known of each server, by its id, from two requests for them all.

        The configurations come from the export, so their etags are empty and no patch takes them.
        A server that has changed since `status` was read is asked for by itself.
        """
        exported = {entry.name: entry for entry in self.client.export_config().servers}
        listed = {(server.id, server.revision): server for server in self.client.list_servers()}

        def complete(each: ServerStatus) -> tuple[Server, ServerConfig, ServerStatus]:
            server, entry = listed.get((each.id, each.revision)), exported.get(each.name)
            if not (server and entry):
                return self.server(each.id), self.config(each.id), each
            config = ServerConfig(**asdict(entry), id=each.id, revision=each.revision, etag="")
            return server, config, each

        return {each.id: complete(each) for each in status.servers}

    def status_of(self, server_id: str) -> ServerStatus | None:
        servers = self.client.get_status(usage=False).servers
        return next((s for s in servers if s.id == server_id), None)

    def _find(self, get: Callable[[str], T], name_or_id: str) -> T:
        """If there is no such server, the error suggests the nearest name."""
        try:
            if name_or_id:
                return get(name_or_id)
        except PaddockError as error:
            if error.status != 404:
                raise
        names = [server.name for server in self.client.list_servers()]
        advice = did_you_mean(name_or_id, names) or "see `paddock list`"
        raise PaddockError("mcp_server_not_found", f"no server is called `{name_or_id}`; {advice}")

    def report(self, data: object, summary: str) -> None:
        """Print `data` for --json, else `summary`."""
        if self.as_json:
            output.say_json(data)
        else:
            output.say(summary)

    def confirm(self, *clauses: str) -> None:
        """Ask at the terminal unless --yes is given. Fail without a terminal, or on a no."""
        if self.yes or not clauses:
            return
        if not sys.stdin.isatty():
            raise Failure(f"{'; '.join(clauses)}; give --yes to confirm")
        statement = "\n".join(map(sentence, clauses))
        if not click.confirm(safe(f"{statement} Go on?"), err=True):
            raise Failure("nothing was changed")


def command(
    name: str, summary: str | None = None, *, examples: Sequence[str], **attributes: Any
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Declare a command. Its function takes an `Invocation` first, and may return an exit status.

    Its help is `summary`, if given, and then the docstring. A `PaddockError`, `ControlError` or
    `DaemonUnreachable` ends it with a message and status 1.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def callback(**params: Any) -> None:
            cli = Invocation(**{name: params.pop(name) for name in _SHARED & params.keys()})
            click.get_current_context().exit(_exit_status(cli, function, params))

        made: click.Command = click.command(
            name,
            help="\n\n".join(filter(None, [summary, inspect.getdoc(function)])),
            epilog="\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples),
            **attributes,
        )(callback)
        made.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON, for programs."),
            click.Option(
                ["--runtime-dir"],
                type=click.Path(readable=False),
                metavar="DIR",
                help=f"The daemon's runtime directory.  [env: {runtime.RUNTIME_DIR_VARIABLE}]",
            ),
        ]
        return made

    return decorate


yes_option: Final = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def _exit_status(
    cli: Invocation, function: Callable[..., int | None], params: dict[str, Any]
) -> int:
    try:
        with cli.resources, reaching_daemon():
            return function(cli, **params) or 0
    except KeyboardInterrupt:
        output.note("\nInterrupted.")
        return _INTERRUPTED
    except ControlError as error:
        failure = PaddockError(error.code, error.message, details=error.details)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    except PaddockError as error:
        failure = error
    except BrokenPipeError:
        raise  # Click ends quietly.
    except OSError as error:
        failure = Failure(f"cannot go on: {error}")
    if cli.as_json:
        output.say_json(failure.as_json(), indent=0, err=True)
    else:
        server = params.get("server") or params.get("name") or "SERVER"
        output.error(_error_text(failure, server))
    return 1


def _error_text(error: PaddockError, server: str) -> str:
    message = error.explain("operator")
    message = message.replace("\n", "\n  ") if error.code in _QUOTE_STDERR else one_line(message)
    advice = _ADVICE.get(error.code, "").format(server=server)
    if error.code == "invalid_request":
        advice = f"see `paddock {click.get_current_context().info_name} --help`"
    if error.code == "internal_error":
        advice += f" for request {error.request_id}"
    # A command can replace the table's advice by adding a note to the error.
    notes = getattr(error, "__notes__", [advice] if advice and not error.remedy else [])
    return "; ".join([message, *notes])
