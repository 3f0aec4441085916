"""Paths against real folders and links."""

import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddock_supervisor.pipeline.rules.arguments import CannotCheck, PathsToCheck
from paddock_supervisor.pipeline.rules.paths import PathResolver
from tests.support.properties import seeded
from tests.support.terminal import UNPRIVILEGED

NAMES = ["in", "out", "a", "b", "up", "down", "away", "back", "new", "..", "."]


@pytest.fixture
def root(scratch):
    for name in ("in/a/b", "out"):
        (scratch / name).mkdir(parents=True)
    links = {"in/up": "..", "in/down": "a/b", "in/away": scratch / "out", "out/back": "../in"}
    for name, target in links.items():
        (scratch / name).symlink_to(target)
    return scratch


def passes(path, folder):
    return not PathResolver().violations_in([PathsToCheck(1, "path", [str(path)], (str(folder),))])


@settings(seeded, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(NAMES), max_size=6))
def test_a_path_passes_just_if_both_of_its_readings_are_inside(root, names):
    path = "/".join([f"{root}/in", *names])
    readings = os.path.realpath(path), os.path.realpath(os.path.normpath(path))
    assert passes(path, root / "in") == all(f"{r}/".startswith(f"{root}/in/") for r in readings)


def test_a_folder_may_be_the_root_or_end_in_a_slash_or_not_exist_yet(root):
    assert passes(root / "out/file", "/")
    assert passes(root / "in", f"{root}/in/")
    assert passes(root / "later/résumé", root / "later")


@pytest.mark.parametrize("rest", ["loop", "file/below", "fd/0", "x" * 300, "\udc80"])
def test_an_error_in_resolving_refuses(root, rest):
    (root / "in/loop").symlink_to("loop")
    (root / "in/fd").symlink_to("/proc/self/fd")
    (root / "in/file").touch()
    with pytest.raises(CannotCheck):
        passes(f"{root}/in/{rest}", root)


def test_a_link_in_a_folder_that_may_not_be_entered_refuses(root):
    code = f"from {__name__} import passes; passes('{root}/in/away/file', '{root}/in')"
    (root / "in").chmod(0)
    ended = subprocess.run([*UNPRIVILEGED, sys.executable, "-c", code], capture_output=True)
    (root / "in").chmod(0o700)
    assert b"cannot be judged by rule 1: Permission denied" in ended.stderr


def test_a_rules_folder_follows_only_a_link_that_no_other_user_could_have_put_there(root):
    assert passes(root / "out/file", root / "in/away")
    (root / "in").chmod(0o777)
    with pytest.raises(CannotCheck, match="another user"):
        passes(root / "out/file", root / "in/away")
