"""Which paths a new package gets, from what its arguments and variables name."""

import shutil
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddock_agent.frontend.default_limit import default_file_limit
from paddock_protocol import shapes
from paddock_protocol.config import ConfiguredServer
from paddock_protocol.confinement import PROJECT, Confinement, lies_in, validate_confinement
from tests.support.daemon import definition


@pytest.fixture
def root(scratch, monkeypatch):
    for name in "data", "lib", "browser", "home/.ssh", "home/notes", "home/.local/share/app":
        (scratch / name).mkdir(parents=True)
    for name in "data/app.yaml", "data/key.json", "home/old.db", "browser/chrome":
        (scratch / name).touch()
    (scratch / "browser/chrome").chmod(0o755)
    (scratch / "link").symlink_to("home")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(scratch / "engine.sock"))
    monkeypatch.setenv("HOME", str(scratch / "home"))
    return scratch


def limit_of(args=(), env=None, secrets=None, gaps=None, package="some-server"):
    fields = {"settings": {"env": env or {}}, "material": secrets and {"env": secrets}}
    entry = definition("new", command="npx", args=["-y", package, *args], **fields)
    status = SimpleNamespace(agent_user=None, confinement_gaps=gaps)
    return default_file_limit(shapes.convert(entry, ConfiguredServer), status)


@pytest.mark.parametrize(
    ("given", "read", "write", "closed"),
    [
        (". ./out --port 80 https://example.com/data /api/v1 --remote-dir @/data", "", "", ""),
        ("/usr/share /etc/hosts /dev/stdout", "", "", ""),
        ("@/data ~/notes", "", "@/data @/home/notes", ""),
        ("--output-dir=@/new", "", "@/new/", ""),
        ("--path @/data", "", "@/data", ""),
        ("--db-path @/data/new.db", "", "@/data", ""),
        ("DB_URL=sqlite:///@/data/new.sqlite?mode=rwc", "", "@/data", ""),
        ("MEMORY_FILE_PATH=@/new/memory.json", "", "@/new/", ""),
        ("ALLOWED=@/data,@/lib", "", "@/data @/lib", ""),
        ("~/.local/share/app", "", "@/home/.local/share/app", ""),
        ("--config @/data/app.yaml", "@/data/app.yaml", "", ""),
        ("--config-dir @/data @/data", "@/data", "", ""),
        ("GOOGLE_APPLICATION_CREDENTIALS=@/data/key.json", "@/data/key.json", "", ""),
        ("@/data/app.yaml", "@/data/app.yaml", "", ""),
        ("PYTHONPATH=@/lib:@/data PATH=/usr/bin:@/browser", "@/lib @/data @/browser", "", ""),
        ("--executable-path @/browser/chrome", "@/browser", "", ""),
        ("~/.ssh", "@/home/.ssh", "", ""),
        ("/ ~ @ @/link @/data/..", "", "", "/ @/home @"),
        ("--db-path ~/old.db", "", "@/home/old.db", "@/home"),
        ("--db-path ~/.config/app.db", "", "", "@/home/.config/"),
        ("MEMORY_FILE_PATH=~/.claude/memory.json", "", "", "@/home/.claude/"),
        ("--data-dir ~/.config/app", "", "@/home/.config/app/", ""),
        ("--output ~/.bashrc.log", "", "", "@/home"),
        ("DOCKER_HOST=unix://@/engine.sock", "", "", "@/engine.sock"),
    ],
)
def test_data_is_written_code_and_settings_are_read_and_no_home_is_opened(
    root, given, read, write, closed
):
    def words(text):
        return text.replace("@", str(root)).split()

    variables = [word for word in words(given) if word[0].isupper()]
    args = [word for word in words(given) if word not in variables]
    files, left = limit_of(args, dict(word.split("=", 1) for word in variables))
    assert (files.read, files.write, left) == (words(read), [PROJECT, *words(write)], words(closed))


def test_a_secret_counts_only_if_it_is_a_path(root):
    secrets = {"KEY_FILE": f"{root}/data/key.json", "KEY": "/tmp9x2Lm/Q7vB4n", "OTHER": "/usr"}
    assert limit_of(secrets=secrets).files.read == [f"{root}/data/key.json"]


def test_a_presets_logins_are_for_a_server_without_a_key(root):
    entry = definition("aws", command="uvx", args=["awslabs.aws-api-mcp-server@latest"])
    status = SimpleNamespace(agent_user=None, confinement_gaps=None)
    for material, expected in (None, True), ({"env": {"AWS_SECRET_ACCESS_KEY": "x"}}, False):
        server = shapes.convert(entry | {"material": material}, ConfiguredServer)
        files = default_file_limit(server, status).files
        assert (f"{root}/home/.aws/credentials" in files.read) == expected


def test_without_mounts_it_asks_for_nothing_that_would_be_refused(root):
    args = [f"{root}/data", "--config", f"{root}/data/app.yaml"]
    assert limit_of(args).files.exceptions
    assert not limit_of(args, gaps={"mounts": "none"}).files.exceptions


def test_any_arguments_give_a_valid_limit_that_opens_no_home(root):
    parts = [str(root), "/", "~", "..", "/home", "/link", "/a.db", "--db=", ":", "\0", "\n", "é"]

    @given(st.lists(st.lists(st.sampled_from(parts), max_size=5).map("".join), max_size=5))
    def check(args):
        files = limit_of(args).files
        validate_confinement(Confinement(files=files), "stdio")
        assert not any(lies_in(f"{root}/home", path) for path in files.read + files.write)

    check()


def test_paths_past_the_most_that_a_limit_holds_are_reported(root):
    files, closed = limit_of(env={f"DIR{n}": f"{root}/data/{n}" for n in range(64)})
    assert (len(files.write), len(closed)) == (64, 1)


@pytest.mark.parametrize(("link", "shared"), [(".config", "data"), (".local", "data/state")])
def test_a_shared_folder_stays_closed_under_the_name_that_a_link_leads_to(root, link, shared):
    shutil.rmtree(root / "home" / link, ignore_errors=True)
    (root / "home" / link).symlink_to(root / "data")
    (root / shared).mkdir(exist_ok=True)
    assert limit_of([str(root / shared)]).closed == [str(root / shared)]
