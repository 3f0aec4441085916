"""The wording of each remedy, for each kind of reader.

The code that meets an error knows what would mend it, but not who will read about it. An operator
has the `paddock` command, a control plane has the API, and an agent has neither. The bridge words
remedies too, so this module needs only the standard library.
"""

import shlex
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

Reader = Literal["operator", "api", "agent"]


class _Wording(NamedTuple):
    """`{options}` stands for the remedy's values, each preceded by `option`.

    Without a wording for the `api`, a control plane gets the operator's.
    """

    operator: str
    api: str = ""
    agent: str = "only an operator can change that, so tell the user"
    option: str = ""


_NEEDS_CREDENTIALS: Final = "an operator must give it credentials, so tell the user"
_RISK_OF_CWD: Final = (
    "anyone who can write to that folder can then make the server run their code, and so take its "
    "credentials"
)

WORDINGS: Final = {
    "reconnect": _Wording(
        "reconnect to the server, or restart the harness",
        "connect again to get the current configuration",
        "a new call will go to the server as it is now",
    ),
    "login": _Wording("run `paddock login {server}`", "authorize it", _NEEDS_CREDENTIALS),
    "configure_client": _Wording(
        "run `paddock logout {server}`, and configure a client of that provider",
        "remove its credentials, and configure a client of that provider",
    ),
    "create_client": _Wording(
        "create a client at the provider, and give it with "
        "`paddock edit {server} --client-id ID --client-secret SOURCE`",
        "create a client at the provider, and set oauth.clientId and material.clientSecret",
    ),
    "override_oauth": _Wording(
        "if you trust that provider, run `paddock edit {server} {options}`",
        "if you trust that provider, set {values} in settings.oauth",
        option="--oauth-override",
    ),
    "edit_server": _Wording(
        "check its {values} with `paddock show {server}`, and correct that with `paddock edit`",
        "check its {values}",
    ),
    "check_address": _Wording("see that the daemon runs, and that this is its control address"),
    "check_command": _Wording("see that the command runs `paddock dial-stdio` beside the daemon"),
    "see_baseline": _Wording("`paddock baseline` shows what is allowed", "see the baseline"),
    "read_daemon_log": _Wording("the daemon's log may say why"),
    "restart_daemon": _Wording("restart the daemon"),
    "supply_credentials": _Wording(
        "`paddock rotate {server}` supplies it", "supply it as material", _NEEDS_CREDENTIALS
    ),
    "take_secret_files": _Wording(
        "if you trust the present one, run `paddock rotate {server} --from-files`",
        "if you trust the present one, rotate its credentials with fromFiles",
    ),
    "protect_secret_file": _Wording("let only the daemon's user reach it, as with mode 0400"),
    "keep_secret": _Wording("{options} keeps it secret", "give it as material", option="--env"),
    "renew_credentials": _Wording(
        "renew them with `paddock rotate {server}`", "renew them", _NEEDS_CREDENTIALS
    ),
    "add_credentials": _Wording(
        "give it a secret header, or OAuth, with `paddock edit {server}`",
        "set its authentication to headers or oauth",
        _NEEDS_CREDENTIALS,
    ),
    "try_transport": _Wording("check the url, and whether it needs transport `{values}`"),
    "follow_origin": _Wording("if you trust that origin, make it the server's url"),
    "trust_ca": _Wording("add its CA to the daemon's SSL_CERT_FILE"),
    "resume": _Wording("`paddock resume {server}` ends the suspension", "resume it"),
    "enable": _Wording("`paddock enable {server}` turns it on", "enable it"),
    "list_servers": _Wording(
        "`paddock list` shows the configured ones",
        "list the servers to see the configured ones",
        "list_servers shows the configured ones",
    ),
    "read_logs": _Wording("`paddock logs {server}` has more", "the server's log has more"),
    "approve_pins": _Wording(
        "review and approve it with `paddock pins {server}`",
        "review and approve the server's pins",
        "it awaits an operator's approval, so tell the user",
    ),
    "replace_rule": _Wording(
        "`paddock rules {server} remove {values}` removes it, so that you can add a corrected one",
        "replace the server's rules with corrected ones",
    ),
    "allow_method": _Wording(
        "to allow that, run `paddock edit {server} {options}`, with its present methods too",
        "to allow that, add {values} to its settings.methods",
        option="--method",
    ),
    "allow_hosts": _Wording(
        "to allow that, run `paddock confine {server} {options}`",
        "to allow that, add {values} to its confinement.network.allow",
        option="--host",
    ),
    "allow_reading": _Wording(
        "if it needs more, run `paddock confine {server} {options}`, or the same with --write",
        "if it needs more, add {values} to its confinement.files.read or .write",
        option="--read",
    ),
    "allow_writing": _Wording(
        "if it should write there, run `paddock confine {server} {options}`",
        "if it should write there, add {values} to its confinement.files.write",
        option="--write",
    ),
    "unhide": _Wording(
        "{values} is hidden on purpose, and only `paddock confine {server} {options}` opens it",
        "{values} is hidden on purpose, and only removing it from files.hide opens it",
        option="--drop",
    ),
    "drop_paths": _Wording(
        "to run it without that, use `paddock confine {server} {options}`",
        "to run it without that, remove {values} from its confinement.files",
        option="--drop",
    ),
    "limit_network": _Wording(
        "give the daemon a --server-user, or run `paddock confine {server} --host HOST`",
        "give the daemon a --server-user, or give the server a confinement.network",
    ),
    "drop_brokered": _Wording(
        "store it, or run `paddock confine {server} {options}`",
        "supply it as material, or remove {values} from its confinement.broker",
        option="--drop",
    ),
    "lift_limit": _Wording(
        "to run it without that limit, use `paddock confine {server} {options}`",
        "to run it without that limit, remove {values} from its confinement",
        option="--lift",
    ),
    "set_cwd": _Wording(
        f"give the absolute path, or run `paddock edit {{server}} --cwd DIR` ({_RISK_OF_CWD})",
        f"give the absolute path, or set its cwd ({_RISK_OF_CWD})",
    ),
    "wait_for_install": _Wording(
        "the install goes on, and `paddock check {server}` waits for it",
        "the install goes on, so try again later",
        "the install goes on, so try again in a minute",
    ),
    "retry_install": _Wording(
        "`paddock check {server}` tries again, and `paddock edit {server} --install launcher` runs "
        "the command as it is written",
        "check it to try again, or set its settings.install to launcher",
    ),
    "name_registry": _Wording(
        "say which registry is meant: start the daemon with {values}, or run "
        "`paddock edit {server} --set {values}=URL`",
        "say which registry is meant, by {values} in the daemon's environment or in settings.env",
    ),
    "write_elsewhere": _Wording(
        "its package is read-only, so give it a path outside it by an argument or a variable, or "
        "run `paddock edit {server} --install launcher`",
        "its package is read-only, so give it a path outside it by an argument or a variable, or "
        "set its settings.install to launcher",
    ),
    "change_folder": _Wording("start the harness in a folder that exists"),
    "call_again": _Wording("make the call again"),
    "use_keyless_server": _Wording(
        "work on the repository through a server without secrets, and do not set safe.directory"
    ),
    "set_daemon_flag": _Wording("start the daemon with {values}"),
    "pass_env": _Wording(
        "start the daemon with {options} to let every server read it, or give it to this server "
        "alone as a write-only variable",
        option="--pass-env",
    ),
    "free_uids": _Wording(
        "widen --server-uids, or remove the folders of deleted servers from {values}"
    ),
    "enter_project": _Wording(
        "work in {values}, or offer it everywhere with `paddock edit {server} --project ''`",
        "open the session in {values}, or remove its settings.project",
    ),
    "join_group": _Wording("run as the daemon's user, or as a member of its {values}"),
    "start_daemon": _Wording(
        "start the daemon with `paddock autostart` (now and at each login) or `paddock serve`, "
        "or give its --runtime-dir",
        "start the daemon, or name its runtime directory",
    ),
}


def advice(
    action: str, reader: Reader, server: str | None = None, values: Sequence[str] = ()
) -> str | None:
    """None for an action that only a newer release knows."""
    wording = WORDINGS.get(action)
    if wording is None:
        return None
    template: str = getattr(wording, reader) or wording.operator
    return template.format(
        server=server or "SERVER",
        values=", ".join(values),
        options=" ".join(f"{wording.option} {shlex.quote(value)}" for value in values),
    )
