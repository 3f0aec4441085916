"""Properties of the way from one record to the next, over generated histories of patches."""

from contextlib import suppress

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from paddock_protocol.config import ConfiguredServer
from paddock_protocol.servers import MaterialNames
from paddock_protocol.shapes import InvalidField, convert, decode
from paddock_supervisor.state.changes import fill_omitted, next_record, restore
from paddock_supervisor.state.material import union
from paddock_supervisor.state.patching import apply_patch
from paddock_supervisor.state.records import ServerRecord
from tests.support.daemon import definition
from tests.support.patches import histories, patches
from tests.support.properties import seeded


def after(history, record=None):
    first = convert(definition("s", command="one"), ConfiguredServer)
    record = record or next_record(None, first, "agent")
    for patch in history:
        with suppress(InvalidField):
            record = next_record(record, apply_patch(record, patch), "agent")
    return record


def as_read_back(value):
    return decode(msgspec.json.encode(value), type(value))


@seeded
@given(histories, histories)
def test_applying_an_export_restores_it_whatever_happened_between(before, between):
    original = after(before)
    saved = as_read_back(original.export_entry())
    changed = after(between, original)
    document = fill_omitted(changed, saved)
    # An export has no secrets, and applying it deletes none that can stay. So it restores all but
    # those, and is refused rather than hand them to the agent.
    secrets = document.material.names
    try:
        record = next_record(changed, document, "agent")
    except InvalidField as refusal:
        assert (refusal.field, saved.settings.run_as) == ("settings.runAs", "agent")
        assert secrets
        return
    expected = replace(saved, material_names=union(saved.material_names, secrets))
    # Nor does it forget the first approved tools, if they were not yet recorded then.
    if saved.settings.pin_tools and saved.pins is None:
        expected = replace(expected, pins=changed.pins)
    assert record.export_entry() == expected
    assert record.revision - changed.revision in (0, 1)
    assert next_record(record, fill_omitted(record, saved), "agent") is record


@seeded
@given(histories)
def test_whatever_was_accepted_can_be_stored_mirrored_and_applied_elsewhere(history):
    record = after(history)
    assert msgspec.json.decode(msgspec.json.encode(record), type=ServerRecord) == record
    assert restore(as_read_back(record.mirror_entry())).mirror_entry() == record.mirror_entry()
    assert (
        next_record(None, as_read_back(record.export_entry()), "agent").export_entry()
        == record.export_entry()
    )


@seeded
@given(histories)
def test_the_document_that_was_read_is_a_patch_that_changes_nothing(history):
    record = after(history)
    document = msgspec.json.decode(msgspec.json.encode(record.config()))
    assert next_record(record, apply_patch(record, document), "agent") is record


@seeded
@given(histories, patches)
def test_a_patch_changes_nothing_the_second_time(history, patch):
    once = after([*history, patch])
    assert after([patch], once) is once


@seeded
@given(histories, st.sampled_from([{"command": "other"}, {"url": "http://other.test/"}]))
def test_no_secret_follows_a_server_to_another_destination(history, destination):
    record = after(history)
    transport = "http" if "url" in destination else "stdio"
    moved = after([destination | {"transport": transport, "rules": None}], record)
    assert moved.revision == record.revision + 1
    assert moved.material.names == MaterialNames()
