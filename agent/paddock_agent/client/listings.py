"""The servers and tools that a harness sees, read from `mcp.sock`. It is not public."""

from typing import Any

from paddock_agent import runtime
from paddock_agent.client.blocking_gateway import connect, open_session
from paddock_agent.client.errors import UNEXPECTED_REPLY, own_error
from paddock_protocol.hello import Hello, ListedServer, ServerDestination
from paddock_protocol.remedies import Remedy


def list_servers(runtime_dir: str | None, timeout: float | None = None) -> list[ListedServer]:
    """The enabled servers."""
    with connect(runtime_dir, Hello(runtime.HELLO_VERSION), timeout) as (_, welcome):
        return welcome.servers or []


def list_destinations(runtime_dir: str | None) -> list[ServerDestination]:
    """The destinations of all servers, enabled or not."""
    with connect(runtime_dir, Hello(runtime.HELLO_VERSION, destinations=True)) as (_, welcome):
        if welcome.destinations is None:
            raise own_error(
                UNEXPECTED_REPLY, "the daemon is older than this program", Remedy("restart_daemon")
            )
        return welcome.destinations


def list_tools(
    runtime_dir: str | None, server: str, timeout: float | None = None
) -> list[dict[str, Any]]:
    """The tools that the policy allows. Silence for `timeout` seconds raises `TimeoutError`."""
    with open_session(runtime_dir, server, timeout) as session:
        return session.list_tools()
