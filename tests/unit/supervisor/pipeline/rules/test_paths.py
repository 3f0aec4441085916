"""Paths against real folders and links."""

import fnmatch
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddock_supervisor.pipeline.rules.arguments import CannotCheck, PathsToCheck
from paddock_supervisor.pipeline.rules.cached_lookup import is_surely_without_links
from paddock_supervisor.pipeline.rules.path_globs import compile_globs
from paddock_supervisor.pipeline.rules.paths import PathResolver, surely_pass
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


def passes(path, folder, *excepted):
    check = PathsToCheck(1, "path", [str(path)], (str(folder),), excepted)
    is_passing = False
    try:
        is_passing = not PathResolver().violations_in([check])
        return is_passing
    finally:
        # The resolver has just brought the names into the kernel's cache.
        assert is_passing or not surely_pass([check])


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


@pytest.mark.parametrize(
    ("rest", "is_allowed"),
    [
        *((rest, True) for rest in (".envrc", "x.env", ".github/a", "a/../b", "down/x", "vaults")),
        *((rest, False) for rest in (".env", "a/.env", ".git/hooks/new", ".ENV", "./a//.env/")),
        *(
            (rest, False)
            for rest in ("a/../.env", "down/../../.env", ".git/../x", ".env ", '.env"')
        ),
        *((rest, False) for rest in ("to-env", "to-git/config", "a/.env", "through", "a\\.env")),
        *((rest, False) for rest in ("secret/x", "vault/x", "caf\u00e9", "cafe\u0301", "b/k.pem")),
    ],
)
def test_an_exception_holds_however_the_path_is_spelled(root, rest, is_allowed):
    links = {"to-env": ".env", "to-git": ".git", "a/.env": "b", "through": "a/.env"}
    for name, target in (links | {"secret": "vault"}).items():
        (root / "in" / name).symlink_to(target)
    globs = "**/.env", "**/.git", "*.pem", "cafe\u0301", f"{root}/out/back/secret"
    assert passes(f"{root}/in/{rest}", root, *globs) == is_allowed


def matches_by_names(glob, names):
    if not glob:
        return True
    if glob[0] == "**":
        return any(matches_by_names(glob[1:], names[start:]) for start in range(len(names) + 1))
    is_first = bool(names) and fnmatch.fnmatchcase(names[0], glob[0])
    return is_first and matches_by_names(glob[1:], names[1:])


@settings(seeded, max_examples=500)
@given(
    st.lists(
        st.sampled_from(["**", "*", "a", "a*", "*b", "a*b*a", "?b", "[!a]*", "+"]), max_size=4
    ),
    st.lists(st.text("ab+", min_size=1, max_size=4), max_size=5),
)
def test_a_glob_matches_just_the_paths_at_or_under_its_names(glob, names):
    pattern = compile_globs(("/" + "/".join(glob),))
    assert bool(pattern.match("/".join(["", *names, ""]))) == matches_by_names(glob, names)


def test_no_path_makes_a_glob_try_every_way_to_match():
    pattern = compile_globs(("**/a/" * 20 + "b", "*a" * 20 + "b"))
    assert not pattern.match("/a" * 2000 + "/")
    assert not pattern.match("/" + "a" * 4000 + "/")


@settings(seeded, max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["a", "b", "down", "away", "new", "file"]), max_size=3),
    st.lists(st.sampled_from(["in/away", "in/loop", "in/file/x", "out", "/proc/x"]), max_size=2),
    st.lists(st.sampled_from(["in/down", "in/a", "out/back/a/*", "in/loop"]), max_size=2),
)
def test_no_path_passes_at_once_that_the_resolver_would_refuse(root, names, folders, globs):
    if not (root / "in/file").exists():
        (root / "in/file").touch()
        (root / "in/loop").symlink_to("loop")
        (root / "in").chmod(0o777)
    folders, globs = ([str(root / name) for name in each] for each in (["in", *folders], globs))
    check = PathsToCheck(1, "path", [str(root.joinpath("in", *names))], (*folders,), (*globs,))
    try:
        is_refused = bool(PathResolver().violations_in([check]))
    except CannotCheck:
        is_refused = True
    assert not (is_refused and surely_pass([check]))


def test_a_cached_name_passes_at_once_only_until_it_becomes_a_link(root):
    check = PathsToCheck(1, "path", [f"{root}/in/a/file"], (f"{root}/in",), (f"{root}/in/key",))
    (root / "in/a/file").touch()
    (root / "in/key").touch()
    for link, target in (("in/key", "a"), ("in/a/file", "/")):
        assert surely_pass([check]) == is_surely_without_links("/")  # The call may be missing.
        (root / link).unlink()
        (root / link).symlink_to(target)
        assert not surely_pass([check])
        (root / link).unlink()
        (root / link).touch()
    assert not surely_pass([PathsToCheck(1, "path", ["/proc/cpuinfo"], ("/",))])
