"""How well a server is protected."""

from paddock_protocol.servers import Server
from paddock_protocol.status import ServerStatus


def lacks_credentials(server: Server, status: ServerStatus) -> bool:
    """Whether it waits for a secret or a login, so that a check would say nothing about it."""
    needs_login = server.authentication == "oauth" and not server.credential_configured
    return bool(status.missing) or needs_login
