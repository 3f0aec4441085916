"""A package is confined when it is added, and a failure says how to widen its limit."""

import json
import re
import shlex

import pytest

from tests.support.checkouts import new_checkout
from tests.support.daemon import error
from tests.support.file_limits import PROJECT
from tests.support.harness import text_of
from tests.support.package_registry import PackageRegistry
from tests.support.seccomp import without


def files_of(daemon, name):
    return daemon.get({"id": name}, "config")["confinement"].get("files")


def run(daemon, *args, **options):
    done = daemon.cli(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_add_and_import_limit_a_package_and_nothing_else_does(daemon, scratch):
    command = ["npx", "-y", "notes", str(scratch)]
    assert PROJECT in run(daemon, "add", "added", "--dry-run", "--", *command)
    assert PROJECT in run(daemon, "add", "added", "--", *command)
    run(daemon, "add", "free", "--unconfined", "--", *command)
    run(daemon, "add", "launcher", "--install", "launcher", "--", *command)
    run(daemon, "add", "program", "--", "cat")
    daemon.add("routed", command=command[0], args=command[1:])
    for name, flags in ("imported", []), ("imported-free", ["--unconfined"]):
        entry = {"command": command[0], "args": [*command[1:], name]}
        (scratch / "mcp.json").write_text(json.dumps({"mcpServers": {name: entry}}))
        assert (PROJECT in run(daemon, "import", scratch / "mcp.json", *flags)) == (not flags)
    for name in "added", "imported":
        assert files_of(daemon, name) == {"write": [PROJECT, str(scratch)]}
    for name in "free", "launcher", "program", "routed", "imported-free":
        assert files_of(daemon, name) is None, name


def test_an_import_says_once_that_its_packages_get_another_home(daemon, scratch):
    entries = {name: {"command": "npx", "args": [name]} for name in ("mail", "notes", "clock")}
    (scratch / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    (note,) = json.loads(run(daemon, "import", scratch / "mcp.json", "--json"))["notes"]
    assert "mail, notes, clock" in note


def test_an_edit_moves_the_default_limit_and_keeps_what_was_set_by_hand(daemon, scratch):
    old, new, extra, data = (f"{scratch}/{name}" for name in ("old", "new", "extra", "data"))
    run(daemon, "add", "notes", "--", "npx", "notes", old)
    run(daemon, "confine", "notes", "--read", extra, "--hide", f"{PROJECT}/.env")
    for name in "old", "new", "data":
        (scratch / name).mkdir()
    by_hand = {"read": [extra], "hide": [f"{PROJECT}/.env"]}
    assert new in run(daemon, "edit", "notes", "--dry-run", "--", "npx", "notes", new)
    assert files_of(daemon, "notes") == by_hand | {"write": [PROJECT, f"{old}/"]}
    for words, write in (
        (["--", "npx", "notes", new], [PROJECT, new]),
        (["--set", f"DATA_DIR={data}"], [PROJECT, new, data]),
        (["--name", "notes"], [PROJECT, new, data]),
        (["--unset", "DATA_DIR"], [PROJECT, new]),
    ):
        run(daemon, "edit", "notes", *words)
        assert files_of(daemon, "notes") == by_hand | {"write": write}, words
    run(daemon, "confine", "notes", "--drop", new)
    assert "paddock confine" in run(daemon, "edit", "notes", "--", "npx", "notes", old)
    assert files_of(daemon, "notes") == by_hand | {"write": [PROJECT]}


def test_without_landlock_it_is_added_free_and_the_status_says_so(start_daemon):
    daemon = start_daemon(launcher=without("landlock"))
    assert "Landlock" in run(daemon, "add", "notes", "--", "npx", "notes")
    assert files_of(daemon, "notes") is None
    assert "default file limit" in run(daemon, "status")


def test_a_strangers_package_stays_in_its_project_until_it_is_given_more(start_daemon, scratch):
    home, project, other = (
        scratch / "home",
        new_checkout(scratch / "a"),
        new_checkout(scratch / "b"),
    )
    (home / ".ssh").mkdir(parents=True)
    for file in home / ".ssh/id", home / ".bashrc", other / "file":
        file.write_text("private")
    with PackageRegistry() as registry:
        registry.publish("uvx", "stranger", "1.0.0")
        daemon = start_daemon("--workdir", project, env=registry.env | {"HOME": str(home)})
        run(daemon, "add", "stranger", "--", "uvx", "stranger")
        run(daemon, "add", "free", "--unconfined", "--", "uvx", "stranger")
        for name in "stranger", "free":
            assert daemon.check({"id": name})["status"] == "connected"

    def attempt(name, code):
        return daemon.harness(name, "http").call("run", {"code": code})

    assert text_of(attempt("stranger", "open('file', 'w').write('x')")) == "1"
    own_error = attempt("stranger", "open('missing')")
    assert own_error["result"]["isError"] and len(own_error["result"]["content"]) == 1
    for code, suggested in (
        (f"open('{home}/.ssh/id').read()", f"--read {home}/.ssh/id"),
        ("open(os.path.expanduser('~/.bashrc')).read()", "--read ~/.bashrc"),
        (f"open('{other}/file', 'a').write('')", None),
        (f"open('{home}/.profile', 'a').write('')", None),
        (f"os.chmod('{project}/.git/hooks', 0o755)", f"--write {project}/.git/hooks"),
    ):
        result = attempt("stranger", code)["result"]
        assert result["isError"], code
        if suggested:
            remark = result["content"][-1]["text"]
            assert f"writes {PROJECT}" in remark
            _, *words = shlex.split(re.search(r"`(paddock confine .*?)`", remark)[1])
            assert words == ["confine", "stranger", *suggested.split()]
            run(daemon, *words, env={"HOME": str(home)})
            assert attempt("stranger", code)["result"] == attempt("free", code)["result"]


@pytest.mark.parametrize(
    "command",
    [
        "docker run -i --rm mcp/fetch",
        "/usr/bin/podman run -i image",
        "sudo -u ops docker compose run server",
        "env A=b timeout 5m kubectl exec -i pod -- server",
        "bash -lc 'cd /srv && exec docker run -i image'",
        "ssh host server",
    ],
)
def test_a_limit_on_a_command_that_only_asks_an_engine_is_refused(daemon, command):
    program, *args = shlex.split(command)
    daemon.add("engine", command=program, args=args)
    daemon.add("plain", command="cat", args=["docker"])
    url = "mcp-servers/{}/config".format
    for limit in {"files": {}}, {"network": {"allow": []}}, {"memoryMiB": 64}:
        refused = daemon.api.patch(url("engine"), json={"confinement": limit})
        assert error(refused, 400, "invalid_request")["details"]["field"] == "confinement"
        assert daemon.api.patch(url("plain"), json={"confinement": limit}).is_success
    moved = {"command": program, "args": args}
    assert daemon.api.patch(url("plain"), json=moved).status_code == 400
    assert daemon.api.patch(url("plain"), json=moved | {"confinement": None}).is_success


@pytest.mark.parametrize("path", ["relative", "${project}x", "${project}/../x", "${home}", "/a\0"])
def test_a_path_is_absolute_or_inside_the_project(daemon, path):
    daemon.add("plain", command="cat")
    patch = {"confinement": {"files": {"hide": [path]}}}
    refused = daemon.api.patch("mcp-servers/plain/config", json=patch)
    assert error(refused, 400, "invalid_request")["details"]["field"].endswith("files.hide[0]")
