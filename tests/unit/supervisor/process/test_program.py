"""What counts as a server's own program, which it may read whatever its file limit."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_supervisor.process.keeper import LaunchError, files
from paddock_supervisor.process.keeper.program import files_of, is_within, resolve_links


def lay_out(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content.startswith("-> "):
            path.symlink_to(content[3:])
        else:
            path.write_text(content)
            path.chmod(0o755)


def readable(root, files, argv, untrusted=()):
    lay_out(root, files)
    found = files_of(argv, f"{root}/tools", [str(root / each) for each in untrusted])
    return {name for name in files if is_within(str(root / name), found)}


def test_a_virtual_environment_and_the_python_behind_it(scratch):
    program = {
        "tools/server": "-> ../venv/bin/server",
        "venv/bin/server": f"#!{scratch}/venv/bin/python\n",
        "venv/bin/python": f"-> {scratch}/home/bin/python3",
        "venv/pyvenv.cfg": "",
        "venv/lib/module.py": "",
        "home/bin/python3": "",
        "home/lib/os.py": "",
    }
    others = {"venv/.env": "", "home/.ssh/key": "", "home/share/keyring": "", "tools/other": ""}
    assert readable(scratch, program | others, ["server"]) == program.keys()


def test_a_script_its_packages_and_not_its_arguments(scratch):
    script = "app/node_modules/server/dist/index.js"
    program = {"tools/node": "", script: "", "app/node_modules/library/index.js": ""}
    argv = ["node", "--no-warnings", f"{scratch}/{script}", f"{scratch}/app/data.js"]
    assert readable(scratch, program | {"app/data.js": ""}, argv) == program.keys()


def test_the_interpreter_that_env_finds(scratch):
    program = {"run": "#!/usr/bin/env -S node --flag\n", "tools/node": ""}
    assert readable(scratch, program, [f"{scratch}/run"]) == program.keys()


def test_nothing_is_taken_from_what_the_server_can_rewrite(scratch):
    files = {"out/link": "-> ../secret", "out/script": f"#!{scratch}/secret\n", "secret": ""}
    assert not readable(scratch, files, [f"{scratch}/out/link"], ["out"])
    assert not files_of([f"{scratch}/out/script"], "", [f"{scratch}/out"])


def test_circles_end(scratch):
    files = {"a": f"#!{scratch}/b\n", "b": f"#!{scratch}/a\n", "loop": "-> loop"}
    assert readable(scratch, files, [f"{scratch}/a"]) == {"a", "b"}
    assert set(resolve_links(f"{scratch}/loop")[0]) == {f"{scratch}/loop"}


STEPS = st.lists(st.sampled_from(["folder", "..", ".", "up", "down", "chain"]), max_size=6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(steps=STEPS)
def test_the_links_on_the_way_are_those_that_the_kernel_follows(tmp_path_factory, steps):
    """A path leads elsewhere, or nowhere, without any link that is found, and no other matters."""
    root = tmp_path_factory.mktemp("links").resolve()
    links = {"up": "-> ..", "down": f"-> {root}/folder", "chain": "-> down", "folder/up": "-> .."}
    lay_out(root, links)
    path = "/".join([str(root), *steps])
    if os.path.exists(path):
        found, target = resolve_links(path)
        assert target == os.path.realpath(path)
        for name in links:
            (root / name).rename(root / "aside")
            assert os.path.exists(path) == (str(root / name) not in found)
            (root / "aside").rename(root / name)


@pytest.mark.parametrize("kind", ["read", "provided"])
def test_a_folder_that_becomes_a_link_after_it_was_judged_is_not_allowed(
    scratch, monkeypatch, kind
):
    """Another process of the server can swap what is listed within a folder that it writes."""
    listed = scratch / "listed"
    places = {"read": [], "write": [str(scratch)], "provided": [], kind: [str(listed)]}
    listed.mkdir()

    def walk_then_swap(path):
        found = resolve_links(path)
        if path == str(listed):
            listed.rmdir()
            listed.symlink_to("/")
        return found

    module = "listed" if kind == "read" else "files"
    monkeypatch.setattr(f"{files.__package__}.{module}.resolve_links", walk_then_swap)
    options = {"provided": places.pop("provided"), "home": str(scratch), "workspace": "/none"}
    limits = [{**places, "hide": []}]
    limit = files.FileLimit(
        ["true"], "/bin", "/", limits=limits, project="/", has_mounts=False, **options
    )
    with pytest.raises(LaunchError, match="listed: it was replaced"):
        limit.bind()


def test_a_script_that_becomes_a_link_after_it_was_judged_leads_nowhere(scratch, monkeypatch):
    lay_out(scratch, {"out/script": "", "secret": ""})

    def is_a_link_only_later(path):
        if path == f"{scratch}/out/script":
            os.remove(path)
            os.symlink("../secret", path)
        return False

    monkeypatch.setattr(os.path, "islink", is_a_link_only_later)
    assert files_of([f"{scratch}/out/script"], "", [f"{scratch}/out"]) == []
