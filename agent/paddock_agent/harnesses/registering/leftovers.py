"""The other places in which a harness keeps the credentials of an entry that is retired."""

import os
from collections.abc import Collection
from pathlib import Path

from paddock_agent.harnesses.common.place import Place
from paddock_agent.harnesses.common.setup import ConfigFile, Layer, Setup, members, value_at
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import read_text
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.registering.survey import Found, Served, survey


def without_grants(harness: Harness, place: Place, names: Collection[str]) -> list[Document]:
    """With its entry gone, only the agent would still find a use for a server's OAuth tokens."""
    store = harness.grant_store(place)
    if not names or not os.path.isfile(store.path):
        return []
    document = store.syntax(store.path, read_text(store.path))
    for key, grant in reversed(list(members(value_at(document.data, *store.keys)))):
        if str(value_at(grant, store.named_by) if store.named_by else key) in names:
            document.remove((*store.keys, key))
    return [document]


def cleaned_backup(
    harness: Harness, place: Place, path: Path, served: Served, staying: Collection[Found]
) -> Document:
    backup = ConfigFile(Layer(path, "user"), harness.syntax(path, read_text(path)))
    kept = {each.keys for each in staying}
    for found in survey(harness, Setup(place, [backup]), served):
        if found.server and found.keys not in kept:
            backup.document.remove(found.keys)
    return backup.document
