"""Edits change what they are meant to, and no other byte."""

from pathlib import Path

import pytest

from paddock_agent.harnesses.formats import files, toml_edits
from paddock_agent.harnesses.formats.documents import JsonDocument, TomlDocument
from tests.support.harness_files import is_subsequence

PATH = Path("config")

ENTRY = {"command": "/bin/x", "args": ["a"]}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_json_entry_follows_the_layout_and_leaves_no_trace(newline):
    text = '\ufeff{\n\t"servers": {\n\t\t"mine": 1 // why\n\t},\n\t"big": 1.10e400\n}\n'
    added = '"mine": 1, // why\n\t\t"new": {\n\t\t\t"a": 1\n\t\t}'
    document = JsonDocument(PATH, text.replace("\n", newline))
    document.put(["servers", "new"], {"a": 1})
    assert document.text == text.replace('"mine": 1 // why', added).replace("\n", newline)
    document.remove(["servers", "new"])
    assert document.text == text.replace("\n", newline)


@pytest.mark.parametrize("text", ["", "\ufeff", " \n", "// nothing yet", "{}"])
def test_an_empty_json_file_is_an_empty_configuration(text):
    document = JsonDocument(PATH, text)
    document.put(["servers", "new"], ENTRY)
    assert JsonDocument(PATH, document.text).data == {"servers": {"new": ENTRY}}
    assert is_subsequence(text, document.text)


@pytest.mark.parametrize("text", ["{", "[]", "{,}", '{"a": 1} /* open', '{"a": "x', "[" * 100_000])
def test_what_is_no_json_object_is_refused(text):
    with pytest.raises(files.ConfigError, match=r"cannot (parse|use) config"):
        JsonDocument(PATH, text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_toml_comments_stay_with_the_tables_that_they_describe(newline):
    old = '[mcp_servers.old]\nargs = [\n  "a",\n]\n\n[mcp_servers.old.env]\nA = "1"\n\n'
    text = f'\ufeffmodel = "m"  # mine\n\n{old}# About work\n[profiles.work]\nx = 1\n'
    document = TomlDocument(PATH, text.replace("\n", newline))
    document.put(["mcp_servers", "new"], ENTRY)
    document.remove(["mcp_servers", "old"])
    document.put(["mcp_servers", "new", "args"], ["b"])
    new = '\n[mcp_servers.new]\ncommand = "/bin/x"\nargs = ["b"]\n'
    assert document.text == (text.replace(old, "") + new).replace("\n", newline)


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers = { old = { command = "a" } }\nx = 1 # kept\n',
        'mcp_servers.old.command = "a"\nx = 1 # kept\n[p]\ny = 2',
        '[mcp_servers]\nold = { command = "a" }\n# kept\n[p]\n',
        '["mcp_servers" . \'old\']\ncommand = "a"\n[p] # kept\n[mcp_servers.other]\nurl = "u"\n',
        '[mcp_servers]\nold = {\n  command = "a", # why\n  args = [\n["#"]],\n}\n# kept\n',
        '[mcp_servers.old]\nenv = {\n  A = "}",\n}\n# kept\n[p]\nq = {\n  r = 1,\n}\n',
        'note = """a\r\nb"""\r\n# kept\r\n[mcp_servers.old]\r\nenv = {\r\n  A = "1",\r\n}\r\n',
        'note = """\n[mcp_servers.old]\n# kept\n"""\n[mcp_servers.old]\ncommand = "a"\n',
    ],
)
def test_every_layout_of_toml_can_be_edited(text):
    expected = toml_edits.loads(text)
    expected["mcp_servers"]["new"] = ENTRY
    del expected["mcp_servers"]["old"]
    document = TomlDocument(PATH, text)
    document.put(["mcp_servers", "new"], ENTRY)
    document.remove(["mcp_servers", "old"])
    assert toml_edits.loads(document.text) == expected
    assert "# kept" in document.text


def test_a_repeated_entry_is_removed_each_time_that_it_is_given():
    document = JsonDocument(PATH, '{"servers": {"a": 1, "b": 2, "a": 3}}')
    document.remove(["servers", "a"])
    document.reparse()
    assert document.data == {"servers": {"b": 2}}
