"""The forms in which people write npx and uvx commands."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddock_protocol.package_commands import PackageRequest, Requirement, read_command


def read(line):
    command, *args = shlex.split(line)
    return read_command(command, args), args


@pytest.mark.parametrize(
    ("line", "requirements", "program", "arguments"),
    [
        ("npx -y @scope/server /work -y", [("@scope/server",)], None, "/work -y"),
        ("/usr/local/bin/npx --yes server@latest", [("server", "latest")], None, ""),
        ("npx server@^1.2 -- --port 1", [("server", "^1.2")], None, "-- --port 1"),
        ("npx -y -- 'server@>=1 <3' x", [("server", ">=1 <3")], None, "x"),
        ("npx -q --loglevel error server@next", [("server", "next")], None, ""),
        ("npx -p a@1 --package=b -y run x", [("a", "1"), ("b",)], "run", "x"),
        ("npm exec --yes -- server --port 1", [("server",)], None, "--port 1"),
        ("npm exec server a -y -- --b", [("server",)], None, "a --b"),
        ("npm x --package @s/a -- run", [("@s/a",)], "run", ""),
        ("uvx Mcp_Server --from x", [("mcp-server",)], None, "--from x"),
        ("uvx server@latest", [("server",)], None, ""),
        ("uvx server@1.2", [("server", "==1.2")], None, ""),
        ("uvx server==1.2", [("server", "==1.2")], None, ""),
        ("uvx --from 'a[x,y] >=1, <2' run -q", [("a", ">=1,<2", "[x,y]")], "run", "-q"),
        ("uvx --with 'b[x,y],c>1,<3' a", [("a",), ("b", "", "[x,y]"), ("c", ">1,<3")], None, ""),
        ("uv tool run --python=3.12 -q a b", [("a",)], None, "b"),
    ],
)
def test_a_registry_package_is_read(line, requirements, program, arguments):
    request, args = read(line)
    assert request.requirements == tuple(Requirement(*each) for each in requirements)
    assert request.program == program
    assert [args[index] for index in request.argument_indexes] == arguments.split()


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("npx -y github:owner/repo", "not_from_registry"),
        ("npx -y owner/repo", "not_from_registry"),
        ("npx ./folder", "not_from_registry"),
        ("npx server.tgz", "not_from_registry"),
        ("npx good@npm:other", "not_from_registry"),
        ("npx good@.", "not_from_registry"),
        ("npx -p good ./run", "not_from_registry"),
        ("npx -y", "not_from_registry"),
        ("npx --registry=https://user:secret@example.test server", "unknown_flag"),
        ("npx -c 'server secret'", "unknown_flag"),
        ("npm exec server --port 1", "unknown_flag"),
        ("uvx --from git+https://secret@example.test/a a", "not_from_registry"),
        ("uvx --with ./local a", "not_from_registry"),
        ("uvx --index-url https://example.test a", "unknown_flag"),
        ("uvx python@3.12 server.py", "not_from_registry"),
        ("cmd /c npx -y server", "windows_command"),
    ],
)
def test_another_form_gives_the_reason_without_repeating_a_value(line, code):
    reason, _ = read(line)
    assert reason.code == code
    assert "secret" not in reason.cause


@pytest.mark.parametrize("line", ["node server.js", "npm start", "uv run server", "bunx server"])
def test_other_commands_are_no_launchers(line):
    assert read(line)[0] is None


def test_only_the_packages_and_the_python_change_the_digest():
    same = ["uvx a", "uvx a@latest --port 1", "uv tool run -q --from A other"]
    different = ["uvx a", "uvx a==1", "uvx a[x]", "uvx --with b a", "uvx -p 3.12 a", "npx a"]
    assert len({read(line)[0].digest for line in same}) == 1
    assert read("npx a")[0].digest == read("npx -y a@latest")[0].digest
    assert len({read(line)[0].digest for line in different}) == len(different)


WORDS = st.sampled_from(["-y", "-p", "--", "--from", "--with", "a", "a@1"]) | st.text(max_size=8)


@given(st.sampled_from(["npx", "uvx"]), st.lists(WORDS, max_size=6))
def test_no_requirement_can_be_taken_for_a_flag_a_url_or_a_second_line(command, args):
    request = read_command(command, args)
    for requirement in request.requirements if isinstance(request, PackageRequest) else ():
        assert requirement.name[0] not in "-./"
        assert not set("".join(requirement)) & set(":\n#;")
