"""Whether an entry can be retired without losing the only copy of a credential.

The daemon tells only the names of a server's credentials. A digest of their values would let anyone
with harness access test guesses. So a stored value that differs from the entry's goes unnoticed.
"""

from collections.abc import Collection

from paddock_agent.harnesses.importing.entries import URL_KEYS
from paddock_agent.harnesses.registering.survey import Found
from paddock_protocol.hello import Destination
from paddock_protocol.servers import CLIENT_SECRET


def reason_to_keep(found: Found, server: Destination, logins: Collection[str]) -> str | None:
    """What the server lacks of the entry, and how to supply it."""
    name, secrets = server.name, found.secrets
    if not found.has_destination or not found.is_direct:
        return None
    if server.missing:
        return f"has no value for {', '.join(server.missing)}; run `paddock rotate {name}`"
    if secrets is None:
        unreadable = "may lack its credentials, which cannot be read; correct the entry"
        return unreadable if found.particulars else None
    if secrets and found.digests and server.digest not in found.digests:
        return "has another command or URL; import the entry under another name"
    held = {each.lower() for each in server.held}
    # With the same digest, the server has what is inline: as it is, or through a reference.
    needed = [*secrets.apart, *(() if found.digests else secrets.inline)]
    if lacking := [each for each in needed if each.lower() not in held]:
        return f"lacks {', '.join(lacking)}; set that with `paddock edit {name}`"
    has_a_way_in = server.logged_in or held - {CLIENT_SECRET.lower()}
    if has_a_way_in or not any(map(found.entry.get, URL_KEYS)):
        return None
    if found.name in logins:
        return f"is not logged in; run `paddock login {name}`"
    if found.entry.get("headersHelper"):
        return f"has no headers; set them with `paddock edit {name}`"
    return None
