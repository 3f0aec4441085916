"""Findings about how the daemon was started, and about the harnesses' own files."""

import grp
import shlex
from collections.abc import Iterator
from pathlib import Path

from paddock_agent import runtime
from paddock_agent.agent_user import Agent
from paddock_agent.doctor import Finding
from paddock_agent.harnesses.common.launchers import registered_dir
from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.table import HARNESSES
from paddock_protocol.status import Setup, Status


def of_daemon(status: Status, setup: Setup, agent: Agent | None, run_dir: str) -> Iterator[Finding]:
    serve = "paddock serve --server-user SERVERS --agent-user AGENT --harness-group AGENT"
    if setup.personal and not status.servers_apart:
        problem = (
            "Everything runs as you, so the agent's shell, and a server without a file limit, can "
            "read the stored keys. Only a container or another user keeps the agent out."
        )
        mend = "paddock doctor --ignore one_user  # to accept it"
        yield Finding("one_user", problem, mend, lowered_to="warning")
    elif not status.servers_apart:
        problem = "Servers run as root or as the daemon's user, so each can read every credential."
        yield Finding("one_user", problem, f"sudo {serve}")
    elif agent is None:
        problem = (
            "The daemon does not know the agent's user, so files that servers write are not the "
            "agent's, and what the agent can reach was not examined."
        )
        yield Finding("no_agent_user", problem, "paddock serve --agent-user AGENT ...")
    if agent and agent.uid in (0, setup.uid):
        problem = (
            f"The agent, {agent.name}, is root or the daemon's user: it can read the database."
        )
        yield Finding("agent_is_trusted", problem, f"sudo useradd AGENT && sudo {serve}")
    elif agent:
        yield from _readable_tokens(setup, agent, run_dir)
    if setup.state_in_root_filesystem and not setup.personal:
        problem = f"{setup.state_dir} is in the root filesystem, so snapshots hold the credentials."
        mend = f"paddock serve --state-dir {runtime.SYSTEM_DIR}/state ...  # or on a volume"
        yield Finding("state_in_root_filesystem", problem, mend)
    if status.storage_error:
        problem = (
            f"Changes that take access away would be lost at a restart: {status.storage_error}"
        )
        yield Finding("not_stored", problem, f"df -h {shlex.quote(setup.state_dir)}  # make room")


def _readable_tokens(setup: Setup, agent: Agent, run_dir: str) -> Iterator[Finding]:
    if agent.can_read(token := Path(run_dir, runtime.CONTROL_TOKEN)):
        problem = f"The agent is in the operator group, so with {token} it can change the policy."
        yield Finding("agent_has_control", problem, _leave_group(agent, token.stat().st_gid))
    if setup.control_token_file and agent.can_read(token := Path(setup.control_token_file)):
        problem = f"The agent can read the control token in {token}, and so change the policy."
        quoted = shlex.quote(str(token))
        mend = f"sudo chown {setup.uid} {quoted} && sudo chmod 600 {quoted}"
        yield Finding("agent_has_control", problem, mend)


def _leave_group(agent: Agent, gid: int) -> str:
    try:
        return shlex.join(["sudo", "gpasswd", "--delete", agent.name, grp.getgrgid(gid).gr_name])
    except KeyError:
        # A group that has no name lists no members, so this is the agent's primary group.
        return f"paddock serve --operator-group GROUP ...  # any but {gid}"


def of_harnesses(place: HarnessPlace) -> Iterator[Finding]:
    for name, harness in HARNESSES.items():
        try:
            entries = list(_bypasses(harness, place))
        except ConfigError as error:
            problem = f"The files of {harness.title} could not be examined: {error}"
            yield Finding("harness_unread", problem, "sudo paddock doctor  # or repair the file")
            continue
        for path in dict.fromkeys(path for path, _ in entries):
            names = ", ".join(server for file, server in entries if file == path)
            problem = f"{harness.title} reaches {names} without Paddock, as {path} says."
            mend = f"paddock import {shlex.quote(str(path))} && paddock harness {name} --replace"
            yield Finding("harness_bypass", problem, mend)


def _bypasses(harness: Harness, place: HarnessPlace) -> Iterator[tuple[Path, str]]:
    """The file and the name of each server that the harness reaches without Paddock."""
    setup = harness.read_setup(place)
    scopes = (scope for data in setup.settings for scope in harness.scopes(data, place))
    if not all(registered_dir(*entry) for scope in scopes for entry in scope.entries.items()):
        # This is slow to load, and a harness that has only Paddock's entries does not need it.
        from paddock_agent.harnesses.registering.survey import direct_entries

        yield from ((each.file.path, each.name) for each in direct_entries(harness, setup))
