"""The other places in which a harness keeps the credentials of an entry that is retired."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Final

from paddock_agent.harnesses.common.place import Place
from paddock_agent.harnesses.common.setup import ConfigFile, Layer, Setup
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import read_text
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.registering.survey import Found, Served, survey
from paddock_protocol import credentials

# Anything shorter may be in a file by chance.
_SHORTEST_SOUGHT: Final = 8


def without_grants(harness: Harness, place: Place, names: Collection[str]) -> list[Document]:
    """With its entry gone, only the agent would still find a use for a server's OAuth tokens."""
    if not names:
        return []
    store = harness.grant_store(place)
    document = store.read()
    # From the end, so that in a list no removal moves a member that is still to come.
    for grant in reversed(list(store.grants(document))):
        if grant.server in names:
            document.remove(grant.keys)
    return [document]


def stray_copies(setup: Setup, retired: Collection[Found], staying: Collection[Found]) -> list[str]:
    """Where a credential is still written, as in a comment or among the harness's variables."""
    in_use = {value for found in staying for _, value in _credentials(found)}
    messages = (
        f"{file.path} still holds the {name} of `{found.name}`; remove it there"
        for found in retired
        for name, value in _credentials(found)
        for file in setup.files
        if value not in in_use and value in file.document.text
    )
    return list(dict.fromkeys(messages))


def _credentials(found: Found) -> Iterator[tuple[str, str]]:
    if found.secrets:
        apart = found.secrets.apart.items()
        sure = [(name, value) for name, value in apart if credentials.is_secret_value(name, value)]
        for name, value in (*sure, *found.secrets.inline.items()):
            if len(token := value.removeprefix("Bearer ")) >= _SHORTEST_SOUGHT:
                yield name, token


def cleaned_backup(
    harness: Harness, place: Place, path: Path, served: Served, staying: Collection[Found]
) -> Document:
    backup = ConfigFile(Layer(path, "user"), harness.syntax(path, read_text(path)))
    kept = {each.keys for each in staying}
    for found in survey(harness, Setup(place, [backup]), served):
        if found.server and found.keys not in kept:
            backup.document.remove(found.keys)
    return backup.document
