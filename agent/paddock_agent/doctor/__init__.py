"""Finds what, in a set-up, lets the agent reach a credential or get round the policy."""

from typing import Final, Literal, NamedTuple

# An error fails `paddock doctor`, a warning fails it only with --strict, and a note never does.
Severity = Literal["error", "warning", "note"]

# The severity and the meaning of each code. The manual lists them.
FINDINGS: Final[dict[str, tuple[Severity, str]]] = {
    "one_user": ("error", "One user runs everything. On a person's own daemon, it is a warning"),
    "no_agent_user": ("error", "The daemon does not know the agent's user"),
    "agent_is_trusted": ("error", "The agent is root or the daemon's user"),
    "agent_has_control": ("error", "The agent can read a control token"),
    "state_in_root_filesystem": ("error", "Snapshots would hold the credentials"),
    "not_stored": ("error", "A change is in force, but could not be stored"),
    "harness_bypass": ("error", "A harness reaches a server without Paddock"),
    "harness_unread": ("error", "A harness's files could not be read"),
    "secret_in_definition": ("error", "A command or a URL holds a credential"),
    "secret_file_exposed": ("error", "The agent can read or replace a file of --secrets-dir"),
    "secret_in_ps": ("error", "A credential shows in a process's arguments"),
    "secret_in_plain_variable": ("error", "A plain variable holds a credential"),
    "masking_off": ("error", "A server's masking is off"),
    "shared_user": ("error", "A server with secrets has no uid of its own"),
    "writable_command": ("error", "The agent can change the program of a server with secrets"),
    "writable_directory": ("error", "The agent can write where a server with secrets starts"),
    "cannot_enforce": ("error", "This machine cannot enforce a server's confinement"),
    "unenforceable_rule": ("error", "A stored rule cannot be enforced, so it denies its tools"),
    "check_failed": ("error", "With --check, a server does not answer"),
    "not_locked": ("warning", "A server's package is not locked"),
    "no_file_limit": ("warning", "A server's files are not limited"),
    "no_network_limit": ("warning", "A server can reach any host"),
    "not_brokered": ("warning", "A server holds a key that is not brokered"),
    "confinement_gap": ("warning", "A file limit leaves something open on this machine"),
    # An image is built without its secrets, so their absence cannot fail the build.
    "missing_credentials": ("note", "A server lacks a secret's value, or a login"),
}


class Finding(NamedTuple):
    """A problem. `mend` is the command that fixes it, with placeholders where one is needed."""

    code: str
    problem: str
    mend: str
    server: str | None = None
    # In place of the code's usual severity.
    lowered_to: Severity | None = None

    @property
    def severity(self) -> Severity:
        severity, _ = FINDINGS[self.code]
        return self.lowered_to or severity

    def as_json(self) -> dict[str, str]:
        fields = self._asdict() | {"severity": self.severity, "lowered_to": None}
        return {name: value for name, value in fields.items() if value is not None}
