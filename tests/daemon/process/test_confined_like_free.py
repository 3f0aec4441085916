"""A server with a file limit gives the results of a free one, on any machine that can limit it."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import data
from tests.support.file_limits import PROJECT, fails, new_name, new_project, prying, shell
from tests.support.landlock import held_at, kernel_abi
from tests.support.seccomp import without
from tests.support.users import PYTHON, confine, needs_root, open_sandbox, pry

pytestmark = needs_root

FILES = {"write": [PROJECT]}
NO_NETWORK = {"allow": []}
GITCONFIG = """\ufeff[user] # who I am\r
    name = "Ada Lovelace"\r
    email = ada@example.com\r
    signingkey = not-for-servers
[http]
    extraHeader = Authorization: not-for-servers
[includeIf "gitdir:~/work/"]
    path = .gitconfig-work
"""


@pytest.fixture(scope="module")
def sandbox():
    with open_sandbox() as sandbox:
        (sandbox.agent_home / ".gitconfig").write_text(GITCONFIG)
        sandbox.as_agent(
            "cd; git config -f .gitconfig-work user.email ada@work.example; git init -q work/app;"
            "mkdir -p .config/git .aws; echo .env > .config/git/ignore; echo keys > .aws/config"
        )
        yield sandbox


@pytest.fixture(scope="module")
def daemon(sandbox):
    with sandbox.daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def free(sandbox, daemon):
    return prying(sandbox, daemon)


def test_it_commits_as_the_agent_would(sandbox, daemon):
    commit = "touch .env f$$; git add .; git commit -qm M; git log -1 --format='%an %ae %ce'"
    for project, email in (
        (new_project(sandbox), "ada@example.com"),
        (sandbox.agent_home / "work/app", "ada@work.example"),
    ):
        confined = prying(sandbox, daemon, project, files={"write": [str(project)]})
        expected = f"Ada Lovelace {email} {email}"
        assert (
            shell(confined, commit) == shell(prying(sandbox, daemon, project), commit) == expected
        )
        assert shell(confined, "git ls-files .env; grep -r not-for-servers ~ || true") == ""


def test_its_own_git_settings_last(sandbox, daemon):
    confined = prying(sandbox, daemon, files={})
    shell(confined, "git config --global alias.own status")
    assert daemon.api.post(f"mcp-servers/{confined.server['id']}/restart").is_success
    assert shell(confined, "git config alias.own; git config user.name") == "status\nAda Lovelace"


def test_a_server_with_a_key_does_not_get_the_agents_name(sandbox, daemon):
    server = daemon.add(new_name("keyed"), **sandbox.server("prying", key="kT9x2LmQ7vB4nR8sW1zY"))
    confine(daemon, server, files=FILES)
    keyed = daemon.harness(server["name"], "http")
    assert fails(keyed, "git config user.name")
    # It starts in its HOME, but its project is the daemon's working directory.
    assert not fails(keyed, f"touch {sandbox.workspace}/keyed")


def test_a_listed_path_in_the_agents_home_is_in_its_own_home_too(sandbox, daemon, free):
    confined = prying(sandbox, daemon, files={})
    shell(confined, "mkdir ~/.aws; echo own > ~/.aws/config")
    for files, expected in ({"read": [f"{sandbox.agent_home}/.aws"]}, "keys"), ({}, "own"):
        confine(daemon, confined.server, files=files)
        again = daemon.harness(confined.server["name"], "http")
        assert shell(again, "cat ~/.aws/config") == expected
        assert fails(again, "touch ~/.aws/new") == bool(files)
    assert shell(free, "cat ~/.aws/config") == "keys"


def test_each_project_in_the_agents_home_is_in_its_own_home_too(sandbox, daemon):
    sandbox.as_agent("cd; mkdir -p code/a code/b; echo a > code/a/file; echo b > code/b/file")
    confined = prying(sandbox, daemon, sandbox.agent_home / "code/a", files=FILES)
    assert shell(confined, "cat ~/code/a/file") == "a"
    daemon.put_settings(confined.server, cwd=f"{sandbox.agent_home}/code/b")
    moved = daemon.harness(confined.server["name"], "http")
    assert shell(moved, "test -L ~/code/a; cat ~/code/b/file") == "b"
    assert fails(moved, "cat ~/code/a/file")


@pytest.mark.parametrize("network", [{}, {"network": NO_NETWORK}], ids=["files", "both"])
def test_pools_terminals_and_temporary_files_work(sandbox, daemon, free, network):
    confined = prying(sandbox, daemon, files={}, **network)
    for code in (
        "import multiprocessing; print(multiprocessing.Pool(1).map(abs, [-1]))",
        "import os; a, b = os.openpty(); open(os.ttyname(b), 'w').write('x'); print(os.read(a, 1))",
        # Java ignores TMPDIR, like this.
        "import tempfile; print(tempfile.NamedTemporaryFile(dir='/tmp').write(b'x'))",
    ):
        script = f'{PYTHON} -c "{code}"'
        assert not fails(free, script)
        assert shell(confined, script) == shell(free, script)


@pytest.mark.parametrize("launcher", [(), without("namespaces")], ids=["mounts", "no mounts"])
def test_a_browsers_socket_fits_in_its_temporary_folder_however_deep_its_home_is(launcher):
    with open_sandbox() as sandbox:
        homes = sandbox.homes / ("deep" * 10)
        with sandbox.daemon("--server-homes", homes, launcher=launcher) as daemon:
            confined = prying(sandbox, daemon, files={})
            folder = shell(confined, "echo made > $TMPDIR/file; echo $TMPDIR")
            address = f"{folder}/{'x' * 44}"
            code = f"import socket; socket.socket(socket.AF_UNIX).bind({address!r})"
            assert pry(confined, code) == "done"
            assert sandbox.as_agent(f"cat {folder}/file; rm {folder}") == "made"


def test_it_can_make_a_sandbox_of_its_own_as_a_browser_does(sandbox, daemon, free):
    script = "unshare --map-root-user --pid --fork id -u"
    assert shell(prying(sandbox, daemon, files={}), script) == shell(free, script) == "0"


def test_it_runs_the_programs_on_the_daemons_path_wherever_they_are_installed():
    with open_sandbox() as sandbox:
        home = sandbox.agent_home
        sandbox.as_agent(
            "cd; mkdir -p .nvm/bin .nvm/lib; echo library > .nvm/lib/code;"
            "touch .nvm/login .bashrc;"
            f"echo cat {home}/.nvm/lib/code > .nvm/bin/tool; chmod +x .nvm/bin/tool"
        )
        with sandbox.daemon(env={"PATH": f"{home}/.nvm/bin:{home}:/usr/bin:/bin"}) as daemon:
            free, confined = prying(sandbox, daemon), prying(sandbox, daemon, files={})
            assert shell(confined, "tool") == shell(free, "tool") == "library"
            for script in "cat {}/.nvm/login", "cat {}/.bashrc", "touch {}/.nvm/bin/other":
                assert fails(confined, script.format(home)), script


@pytest.mark.parametrize("shared", ["/tmp", "/dev/shm"])
def test_it_never_gets_the_shared_temporary_folders(sandbox, daemon, shared):
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        os.chmod(folder, 0o777)
        for name in "listed", "other":
            Path(folder, name).write_text(name)
        confined = prying(sandbox, daemon, files={"read": [f"{folder}/listed"]})
        assert shell(confined, f"cat {folder}/listed") == "listed"
        assert fails(confined, f"cat {folder}/other") and fails(confined, f"touch {folder}/new")
        assert not fails(confined, f"touch {folder}.own")
        assert not os.path.exists(f"{folder}.own")


def test_it_does_not_see_the_terminals_of_others(sandbox, daemon):
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        assert shell(prying(sandbox, daemon, files={}), "ls /dev/pts") == "ptmx"


def test_it_does_not_start_if_what_it_wrote_would_be_lost(sandbox, daemon):
    server = daemon.add(new_name("prying"), **sandbox.server("prying"))
    confine(daemon, server, files={"write": [f"{sandbox.root}.missing"]})
    assert f"{sandbox.root}.missing" in daemon.check(server)["message"]


def test_a_link_of_roots_is_followed_under_a_network_limit(sandbox, daemon, free):
    (link := sandbox.root / "link").symlink_to(new_project(sandbox, "echo text > file"))
    confined = prying(sandbox, daemon, files={"read": [str(link)]}, network=NO_NETWORK)
    assert shell(confined, f"cat {link}/file") == shell(free, f"cat {link}/file") == "text"


def test_a_failed_start_names_the_limit_and_the_path_to_add(sandbox, daemon):
    path = new_project(sandbox, "touch settings") / "settings"
    server = daemon.add(new_name("failing"), command="/bin/cat", args=[str(path)])
    confine(daemon, server, files={"read": ["/srv"]})
    assert "reads /srv" in daemon.check(server)["message"]
    remedy = daemon.get(server, "tools")["remedy"]
    assert (remedy["action"], remedy["values"]) == ("allow_reading", [str(path)])


@contextlib.contextmanager
def listening(address):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        if address.startswith("/"):
            os.chmod(address, 0o777)
        yield address


def connects(harness, address):
    code = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"
    return pry(harness, code) == "done"


def has_own_sockets(harness):
    address = f"{pry(harness, 'import tempfile; result = tempfile.mkdtemp(dir=None)')}/s"
    code = (
        f"import socket; own = socket.socket(socket.AF_UNIX); own.bind({address!r}); own.listen()"
    )
    return pry(harness, code) == "done" and connects(harness, address)


@pytest.mark.parametrize("held", [2, 6, 99])
def test_the_sockets_of_other_programs_are_closed_as_far_as_the_kernel_can(scratch, held):
    abi = min(held, kernel_abi())
    with (
        open_sandbox(held_at(abi, scratch)) as sandbox,
        sandbox.daemon() as daemon,
        listening(f"{sandbox.workspace}/socket") as path,
        listening(f"\0{sandbox.root}") as abstract,
    ):
        free, files = prying(sandbox, daemon), prying(sandbox, daemon, files=FILES)
        network = prying(sandbox, daemon, network=NO_NETWORK)
        assert connects(free, path) and connects(free, abstract) and has_own_sockets(free)
        assert (connects(files, path), connects(files, abstract)) == (abi < 9, abi < 6)
        assert not connects(network, path) and not connects(network, abstract)
        assert (has_own_sockets(files), has_own_sockets(network)) == (True, abi >= 9)
        assert connects(prying(sandbox, daemon, files={"write": [path]}), path)
        for harness in files, network:
            assert not fails(harness, "mkdir a; touch a/f; ln a/f g; rm -r a g")
        assert fails(files, "touch /var/tmp/x")
        assert ("sockets" in daemon.status()["confinementGaps"]) == (abi < 9)
        assert ("Unix sockets" in daemon.cli("status").stdout) == (abi < 9)


@pytest.mark.parametrize("lacking", ["namespaces", "mounts"])
def test_without_a_mount_namespace_landlock_alone_limits_it(lacking):
    with open_sandbox() as sandbox, sandbox.daemon(launcher=without(lacking)) as daemon:
        sandbox.as_agent("git config --global user.name Ada; mkdir ~/.aws; touch ~/.aws/config")
        project, aws = new_project(sandbox), f"{sandbox.agent_home}/.aws"
        confined = prying(sandbox, daemon, project, files=FILES | {"read": [aws]})
        assert shell(confined, "touch file; git config user.name; ls ~/.aws/") == "Ada\nconfig"
        for script in "ls /tmp", "touch /dev/shm/x", "touch ../x", f"ls {sandbox.agent_home}":
            assert fails(confined, script), script
        assert "mounts" in daemon.status()["confinementGaps"]
        assert "hooks" in daemon.cli("status").stdout

        server = confined.server
        for part in "hide", "read":
            files = FILES | {"hide": [], "read": [], part: [f"{PROJECT}/.git"]}
            remedy = {"action": "drop_paths", "server": server["name"], "values": files[part]}
            url, patch = f"mcp-servers/{server['id']}/config", {"confinement": {"files": files}}
            preview = data(daemon.api.patch(f"{url}?dryRun=true", json=patch))
            assert remedy in [each.get("remedy") for each in preview["consequences"]]
            data(daemon.api.patch(url, json=patch))
            assert daemon.check(server)["status"] == "unavailable"
            assert daemon.get(server, "tools")["remedy"] == remedy


def test_the_agents_own_git_work_is_the_same_beside_a_confined_server(sandbox, daemon):
    library = new_project(sandbox)
    work = (
        "git worktree add -q $PWD-tree; git -C $PWD-tree status -s; git worktree remove $PWD-tree;"
        f"git -c protocol.file.allow=always submodule -q add {library} library; git commit -qm A;"
        "git -C library worktree add -q ../inner; git sparse-checkout set --no-cone '/*';"
        "touch f; git stash -qu; git stash pop -q; git clean -qffdx; git status -s; ls -A"
    )
    alone, shared = new_project(sandbox), new_project(sandbox)
    confined = prying(sandbox, daemon, shared, files=FILES)
    assert not fails(confined, "git status")
    assert sandbox.as_agent(f"cd {shared}; {work}") == sandbox.as_agent(f"cd {alone}; {work}")
    assert not fails(confined, "git status") and not list(shared.rglob("commondir.*"))
