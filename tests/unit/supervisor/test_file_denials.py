"""A failed start advises a wider file limit only where that could help."""

import pytest

from paddock_protocol.confinement import FileLimits
from paddock_protocol.errors import Unavailable
from paddock_supervisor.observe.file_denials import FileDenials


@pytest.mark.parametrize(
    ("words", "action"),
    [
        ("ImportError: cannot import name 'Server' from 'mcp' (/store/mcp/__init__.py)", None),
        ("ModuleNotFoundError: No module named 'mcp'", None),
        ("sh: 1: /written/run.sh: Permission denied", None),
        ("cat: {read}/closed: Permission denied", None),
        ("touch: {read}/new: Permission denied", "allow_writing"),
        ("cat: /written/../other: Permission denied", "allow_reading"),
        ("cat: /other/file: Permission denied", "allow_reading"),
    ],
)
def test_the_remedy_fits_the_failure(tmp_path, words, action):
    (tmp_path / "closed").touch(0)
    denials = FileDenials("s", FileLimits(read=[str(tmp_path)], write=["/written"]))
    explained = denials.explain(Unavailable(words.format(read=tmp_path)))
    assert (explained.remedy and explained.remedy.action) == action
    if action:
        assert "denied. Paddock" in " ".join(explained.cause.split())


@pytest.mark.parametrize(
    ("words", "action", "path"),
    [
        ("EACCES: permission denied, open '/shop/.env'", "unhide", "${project}/.env"),
        ("cat: .env: Permission denied", "unhide", "${project}/.env"),
        ("resource busy, rename '/shop/.env.1.tmp' -> '/shop/.env'", "unhide", "${project}/.env"),
        ("cat: /data/keys/a: Permission denied", "unhide", "/data/keys/"),
        ("cat: /other/.env.local: Permission denied", "allow_reading", "/other/.env.local"),
        ("no .env, and EACCES for /other/settings", "allow_reading", "/other/settings"),
        ("cat: /other/data/keys: Permission denied", "allow_reading", "/other/data/keys"),
        ("resource busy, rename '/shop/a.tmp' -> '/shop/a'", "allow_writing", "/shop/a"),
        ("/bin/sh: cannot create /shop/a: Read-only file system", "allow_writing", "/shop/a"),
    ],
)
def test_the_remedy_names_the_refused_path_and_grants_no_hidden_one(words, action, path):
    limits = FileLimits(write=["${project}", "/data"], hide=["${project}/.env", "/data/keys/"])
    _, remedy = FileDenials("s", limits).cause_of(words.encode(), 0)
    assert (remedy.action, remedy.values) == (action, (path,))
