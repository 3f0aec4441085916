"""The credentials of an entry that is to be retired: none is lost, and no copy is left behind.

The daemon reveals only the names of a server's credentials, since a digest of their values would
let anyone with harness access test guesses. Values are compared only with control access, by
`stored_keys`.
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Final

from paddock_agent.harnesses.common.setup import ConfigFile, HarnessPlace, HarnessSetup, Layer
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.importing.extraction import login_field
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.registering.stored_keys import differing_keys
from paddock_agent.harnesses.registering.survey import DaemonServers, ForeignEntry, survey
from paddock_agent.harnesses.table import URL_KEYS
from paddock_protocol import credentials
from paddock_protocol.hello import ServerDestination
from paddock_protocol.servers import CLIENT_SECRET

# A shorter value could be in a file by chance.
_SHORTEST_TOKEN: Final = 8


def reason_to_keep(
    found: ForeignEntry, server: ServerDestination, logins: Collection[str]
) -> str | None:
    """Say which of the entry's credentials the server lacks, and how to supply them."""
    name, secrets = server.name, found.secrets
    if not found.has_destination or not found.is_direct:
        return None
    # A disabled server may lack a value, provided that the entry has none either (checked below).
    if server.missing and (server.enabled or secrets is None or secrets.inline):
        return f"has no value for {', '.join(server.missing)}; run `paddock rotate {name}`"
    if secrets is None:
        unreadable = "may lack its credentials, which cannot be read; correct the entry"
        return unreadable if found.distinguishing_fields else None
    if secrets and found.digests and server.digest not in found.digests:
        return "has another command or URL; import the entry under another name"
    held = {each.lower() for each in server.held}
    if not server.enabled:
        # With KEY unset, `Bearer ${KEY}` is only the scheme, so no credential would be lost.
        held |= {each.lower() for each in server.missing if secrets.apart.get(each) == "Bearer"}
    # With the same digest, the server has what is inline: as it is, or through a reference.
    needed = [*secrets.apart, *(() if found.digests else secrets.inline)]
    if missing := [each for each in needed if each.lower() not in held]:
        return f"lacks {', '.join(missing)}; set that with `paddock edit {name}`"
    if server.logged_in or not any(map(found.entry.get, URL_KEYS)):
        return None
    # The entry's own headers were not enough for the harness, so they replace no login.
    own = {each.lower() for each in (*secrets.apart, *secrets.inline, CLIENT_SECRET)}
    if held - own:
        return None
    if field := login_field(found.entry):
        return f"has no headers in place of `{field}`; set them with `paddock edit {name}`"
    if found.name in logins and "authorization" not in held:
        return f"is not logged in; run `paddock login {name}`"
    return None


def possible_loss(found: ForeignEntry, server: ServerDestination, runtime_dir: str) -> str | None:
    """Say which key may exist only in the entry. Its user may know better, and give --yes."""
    keys = _written_keys(found)
    if not (keys and found.secrets):
        return None
    lost = {name.lower() for name in server.lost_at_reboot}
    if lost and (names := [n for n in keys if n.lower() in lost or n in found.secrets.inline]):
        return (
            f"would lose {', '.join(names)} at a reboot; give the daemon a --state-dir on "
            "a disk or a --secrets-dir, or give --yes if you have another copy,"
        )
    differing = differing_keys(runtime_dir, server.name, keys)
    if differing is None:
        return (
            f"may have another value for {', '.join(keys)}, and comparing them takes control "
            "access; run this with that access, or give --yes if Paddock's is the one to keep,"
        )
    if differing:
        return (
            f"has another value for {', '.join(differing)}; give it the entry's with "
            f"`paddock rotate {server.name}`, or give --yes if Paddock's is the one to keep,"
        )
    return None


def _written_keys(found: ForeignEntry) -> dict[str, str]:
    """The keys that would go with the entry. One that is in a variable or a file stays there."""
    if not found.secrets:
        return {}
    written = json.dumps(found.written, default=str)

    def is_written(name: str, value: str) -> bool:
        pieces = (value, *(each.value for each in credentials.credentials_of(name, value)))
        return any(json.dumps(piece)[1:-1] in written for piece in pieces if piece)

    # A client secret may be in the harness's token file, from which it is removed too.
    return {
        name: value
        for name, value in (found.secrets.apart | found.secrets.inline).items()
        if name == CLIENT_SECRET or is_written(name, value)
    }


def without_grants(harness: Harness, place: HarnessPlace, names: Collection[str]) -> list[Document]:
    """The harness's token file without these servers, so that the agent cannot use their tokens."""
    if not names:
        return []
    store = harness.grant_store(place)
    document = store.read()
    # From the end, so that in a list no removal moves a member that is still to come.
    for server, keys in reversed(list(store.grants(document))):
        if server in names:
            document.remove(keys)
    return [document]


def stray_copies(
    setup: HarnessSetup, retired: Collection[ForeignEntry], staying: Collection[ForeignEntry]
) -> list[str]:
    """A message for each file that still holds a retired entry's credential, as in a comment."""
    in_use = {value for found in staying for _, value in _credentials(found)}
    messages = (
        f"{file.path} still holds the {name} of `{found.name}`; remove it there"
        for found in retired
        for name, value in _credentials(found)
        for file in setup.files
        if value not in in_use and value in file.document.text
    )
    return list(dict.fromkeys(messages))


def _credentials(found: ForeignEntry) -> Iterator[tuple[str, str]]:
    if found.secrets:
        apart = found.secrets.apart.items()
        sure = [(name, value) for name, value in apart if credentials.is_secret_value(name, value)]
        for name, value in (*sure, *found.secrets.inline.items()):
            if len(token := value.removeprefix("Bearer ")) >= _SHORTEST_TOKEN:
                yield name, token


def cleaned_backup(
    harness: Harness,
    place: HarnessPlace,
    path: Path,
    served: DaemonServers,
    staying: Collection[ForeignEntry],
) -> Document:
    """A backup of the user's file, without the entries that were retired from that file."""
    backup = ConfigFile(Layer(path, "user"), harness.syntax.read(path))
    kept = {each.keys for each in staying}
    for found in survey(harness, HarnessSetup(place, [backup]), served):
        if found.server and found.keys not in kept:
            backup.document.remove(found.keys)
    return backup.document
