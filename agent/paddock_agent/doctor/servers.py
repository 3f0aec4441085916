"""Findings about one server."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from paddock_agent.agent_user import Agent
from paddock_agent.doctor import Finding
from paddock_agent.frontend.exposure import ps_shows_others
from paddock_protocol.config import ServerConfig
from paddock_protocol.credentials import holds_credential
from paddock_protocol.extraction import Extraction
from paddock_protocol.servers import Server
from paddock_protocol.status import ServerStatus, Setup

_CODE_SUFFIXES: Final = (".js", ".mjs", ".cjs", ".ts", ".py", ".pyz", ".sh", ".rb", ".jar", ".dll")


@dataclass(frozen=True)
class ServerChecks:
    """The checks of one server. Each yields the `code`, `problem` and `mend` of its findings."""

    server: Server
    config: ServerConfig
    status: ServerStatus
    setup: Setup
    agent: Agent | None
    cannot_enforce: dict[str, str]
    has_own_uid: bool

    def findings(self) -> Iterator[Finding]:
        for check in (
            self._missing_credentials,
            self._readable_secrets,
            self._protections_off,
            self._writable_code,
            self._unenforceable,
        ):
            for code, problem, mend in check():
                yield Finding(code, problem, mend, self.server.name)

    def _missing_credentials(self) -> Iterator[tuple[str, str, str]]:
        server = self.server
        if self.status.missing:
            problem = f"It has no value for {', '.join(self.status.missing)}."
            yield "missing_credentials", problem, f"paddock rotate {server.name}"
        elif server.authentication == "oauth" and not server.credential_configured:
            yield "missing_credentials", "Nobody has logged in.", f"paddock login {server.name}"

    def _readable_secrets(self) -> Iterator[tuple[str, str, str]]:
        server, extraction = self.server, Extraction()
        if (remedy := self.status.last_error_remedy) and remedy.action == "protect_secret_file":
            problem = f"It {self.status.last_error_cause}."
            yield "secret_file_exposed", problem, "sudo chown DAEMON FILE && sudo chmod 400 FILE"
        if server.url:
            target = [extraction.from_url(server.url)]
        else:
            target = ["--", server.command or "", *extraction.from_arguments(server.args or ())]
        if extraction.env:
            problem = "Its definition holds a credential, which is in the export and the mirror."
            secrets = self._secret_options(*extraction.env)
            yield "secret_in_definition", problem, self._edit("--yes", *secrets, *target)
        in_arguments = extraction.env or self._not_brokered(server.referenced_names())
        if server.command and in_arguments and ps_shows_others():
            problem = "A credential is among its arguments, where the agent can read it with `ps`."
            yield "secret_in_ps", problem, "sudo mount -o remount,hidepid=invisible /proc"
        plain = (self.config.settings.env or {}).items()
        if exposed := [name for name, value in plain if holds_credential(name, value)]:
            problem = f"{', '.join(exposed)} looks like a credential, but is a plain variable."
            unset = [f"--unset={name}" for name in exposed]
            secrets = self._secret_options(*exposed)
            yield "secret_in_plain_variable", problem, self._edit("--yes", *unset, *secrets)

    def _protections_off(self) -> Iterator[tuple[str, str, str]]:
        if not self.server.credential_configured:
            return
        if self.server.command and not self._not_brokered(self.config.material_names.env):
            return
        if self.config.settings.mask_results is False:
            problem = "Masking is off, so a tool can hand its credentials to the agent."
            yield "masking_off", problem, self._edit("--mask-results")
        if self.server.command and self.config.settings.run_as == "server":
            problem = "It shares its user with other servers, which can read its credentials."
            yield "shared_user", problem, self._edit("--run-as=auto")

    def _writable_code(self) -> Iterator[tuple[str, str, str]]:
        """Only a server with secrets counts: the agent gains nothing by taking over another."""
        server, agent, cwd = self.server, self.agent, self.config.settings.cwd
        if not (agent and server.command and server.credential_configured):
            return
        # This loads the compression libraries, so it waits until it is needed.
        import shutil

        program = shutil.which(server.command, path=self.setup.search_path) or server.command
        scripts = [each for each in server.args or () if each.endswith(_CODE_SUFFIXES)]
        folder = Path(cwd or self.status.home or "/")
        for path in (folder / each for each in (program, *scripts)):
            if place := agent.writable_part(path):
                problem = f"The agent can change {path}, and so run its own code with the secrets."
                quoted = shlex.quote(str(place))
                mend = f"sudo chown root {quoted} && sudo chmod go-w {quoted}  # or move it"
                yield "writable_command", problem, mend
        if cwd and agent.writable_part(Path(cwd)):
            problem = f"It starts in {cwd}, from where it may load code that the agent put there."
            yield "writable_directory", problem, self._edit("--cwd=")

    def _unenforceable(self) -> Iterator[tuple[str, str, str]]:
        for part, cause in self.cannot_enforce.items():
            if getattr(self.status.confinement, part, None):
                # Without a network limit, a broker needs a uid of its own.
                loses_broker = part == "network" and not self.has_own_uid
                also = " --lift broker" if loses_broker and self.config.confinement.broker else ""
                lift = f"paddock confine {self.server.name} --lift {part}{also}"
                mend = f"{lift}  # or another sandbox"
                yield "cannot_enforce", f"It cannot start: {cause}.", mend
        if broken := self.status.unenforceable_rules:
            # One command for all, since removing a rule renumbers the later ones.
            numbers = " ".join(map(str, broken))
            mend = f"paddock rules {self.server.name} remove {numbers}  # then add it corrected"
            for number, cause in broken.items():
                problem = f"Rule {number} cannot be enforced, so it denies its tools: {cause}."
                yield "unenforceable_rule", problem, mend

    def _not_brokered(self, names: Iterable[str]) -> list[str]:
        """The server gets only a stand-in for any other variable, and a stand-in is no secret."""
        return [name for name in names if name not in (self.config.confinement.broker or {})]

    def _secret_options(self, *new_variables: str) -> list[str]:
        """The options that name all its secrets, since an edit replaces them as a set."""
        names = self.config.material_names
        return [
            *(f"--env={name}" for name in dict.fromkeys((*new_variables, *names.env))),
            *(f"--header={name}" for name in names.headers),
            *(["--auth=oauth"] if names.headers and self.server.authentication == "oauth" else []),
            *(["--client-secret=-"] if names.client_secret else []),
        ]

    def _edit(self, *words: str) -> str:
        return shlex.join(["paddock", "edit", self.server.name, *words])
