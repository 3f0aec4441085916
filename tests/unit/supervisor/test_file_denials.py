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
