"""Finds what, in a set-up, lets the agent reach a credential or get round the policy."""

from typing import Final, Literal, NamedTuple

# An error fails `paddock doctor`, a warning fails it only with --strict, and a note never does.
Severity = Literal["error", "warning", "note"]

SEVERITIES: Final[dict[str, Severity]] = {
    "one_user": "error",
    "no_agent_user": "error",
    "agent_is_trusted": "error",
    "agent_has_control": "error",
    "state_in_root_filesystem": "error",
    "not_stored": "error",
    "harness_bypass": "error",
    "harness_unread": "error",
    "secret_in_definition": "error",
    "secret_file_exposed": "error",
    "secret_in_ps": "error",
    "secret_in_plain_variable": "error",
    "masking_off": "error",
    "shared_user": "error",
    "writable_command": "error",
    "writable_directory": "error",
    "cannot_enforce": "error",
    "unenforceable_rule": "error",
    "check_failed": "error",
    "not_locked": "warning",
    "no_file_limit": "warning",
    "no_network_limit": "warning",
    "not_brokered": "warning",
    "confinement_gap": "warning",
    # An image is built without its secrets, so their absence cannot fail the build.
    "missing_credentials": "note",
}


class Finding(NamedTuple):
    """A problem. `mend` is the command that fixes it, with placeholders where one is needed."""

    code: str
    problem: str
    mend: str
    server: str | None = None

    @property
    def severity(self) -> Severity:
        return SEVERITIES[self.code]

    def as_json(self) -> dict[str, str]:
        fields = self._asdict() | {"severity": self.severity}
        return {name: value for name, value in fields.items() if value is not None}
