"""What a file limit takes away inside the folders that it grants, and when that is renewed."""

import json
import os

import pytest

from tests.support.checkouts import new_checkout
from tests.support.daemon import SERVERS
from tests.support.file_limits import PROJECT, fails, new_name, new_project, prying, shell
from tests.support.users import PYTHON, SERVER, confine, needs_root, open_sandbox, pry

pytestmark = needs_root

FILES = {"write": [PROJECT]}
IDENTITY = "git config --global user.name Ada; git config --global user.email ada@example.com"


# In /tmp, each listed path is also a mount within the server's own /tmp.
@pytest.fixture(scope="module", params=["/tmp", "/var/tmp"])
def sandbox(request):
    with open_sandbox(parent=request.param) as sandbox:
        sandbox.as_agent(f"{IDENTITY}; echo free > ~/.bashrc; mkdir ~/.claude")
        yield sandbox


@pytest.fixture(scope="module")
def daemon(sandbox):
    with sandbox.daemon() as daemon:
        yield daemon


def pid_of(harness):
    return pry(harness, "result = os.getpid()")


def test_it_works_in_its_project_and_nowhere_else(sandbox, daemon):
    project, other = new_project(sandbox), new_project(sandbox, "echo x > file")
    free, confined = prying(sandbox, daemon, project), prying(sandbox, daemon, project, files=FILES)
    work = "mkdir a; echo x > a/f; mv a/f g; cat g; git add g; git status -s; git rm -qf g; rmdir a"
    assert shell(confined, work) == shell(free, work) == "x\nA  g"
    home = sandbox.agent_home
    for script in (
        f"cat {home}/.bashrc",
        f"touch {home}/.profile",
        f"cat {other}/file",
        "touch ../x",
    ):
        assert fails(confined, script) and not fails(free, script), script


def test_what_would_run_code_later_cannot_be_changed(sandbox, daemon):
    layout = (
        "rm -r .git/hooks; mkdir -p .claude tools/hooks real .git/modules/a/b/hooks;"
        "ln -s real .codex;"
        "touch .mcp.json .claude/settings.json shared .git/modules/a/b/HEAD;"
        "git config core.hooksPath tools/hooks; git config include.path ../shared"
    )
    project = new_project(sandbox, layout)
    confined = prying(sandbox, daemon, project, files=FILES)
    for script in (
        *("touch .git/hooks/pre-commit", "git config core.fsmonitor x", "echo x >> .git/config"),
        *("touch tools/hooks/pre-commit", "touch shared", "touch .git/modules/a/b/hooks/x"),
        *("echo x > .mcp.json", "rm .mcp.json", "touch .claude/new", "touch .codex/config.toml"),
        *("mv .git x", "mv .git/hooks .git/x", "mv tools x", "mv .git/modules/a x", "rm .codex"),
        *("ln .git/config x", "chmod +x .mcp.json", "umount .mcp.json"),
        "unshare -rm sh -c 'umount .mcp.json || mount --bind . /mnt'",
    ):
        assert fails(confined, script), script
    moves = "open('f', 'w'); os.rename('f', 'tools/f'); os.rename('tools/f', '.git/f')"
    assert pry(confined, moves) == "done"


def test_hooks_are_protected_whichever_file_names_their_folder(sandbox, daemon):
    project = new_project(
        sandbox,
        "git config --global includeIf.gitdir:/.path .gitconfig-more;"
        "git config -f ~/.gitconfig-more core.hooksPath .global-hooks;"
        "git config include.path ../first; git config -f first include.path second;"
        "git config -f second core.hooksPath included-hooks",
    )
    try:
        confined = prying(sandbox, daemon, project, files=FILES)
        for path in ".global-hooks/pre-commit", "included-hooks/pre-commit", "second":
            assert fails(confined, f"mkdir -p $(dirname {path}); echo x > {path}"), path
        assert not fails(confined, "touch other")
    finally:
        sandbox.as_agent("rm ~/.gitconfig-more")


def test_what_would_run_code_later_cannot_be_created(sandbox, daemon):
    library = new_project(sandbox)
    project = new_project(
        sandbox,
        f"git -c protocol.file.allow=always submodule -q add {library} .deps/library;"
        "rm -r .git/modules/.deps/library/hooks; git init -q vendor/nested; touch check;"
        "ln -s ../../check .git/hooks/pre-push; git config core.hooksPath missing/hooks",
    )
    view = (
        f"cd {project}; git status -s; git submodule status; git worktree list;"
        "git rev-parse --git-dir --git-common-dir --git-path hooks;"
        "git -C .deps/library rev-parse --show-toplevel; git -C vendor/nested status -s"
    )
    before = sandbox.as_agent(view)
    confined = prying(sandbox, daemon, project, files=FILES)
    git_folders = ".git", ".git/modules/.deps/library", "vendor/nested/.git"
    names = "config.worktree", "config", "hooks/pre-commit"
    for path in (
        *(f"{folder}/{name}" for folder in git_folders for name in names),
        *(".claude/settings.json", ".deps/library/.git", "missing/hooks/pre-commit", "check"),
    ):
        assert fails(confined, f"mkdir -p $(dirname {path}); echo x > {path}"), path
        assert fails(confined, f"mkdir -p $(dirname {path}); ln -sf x {path}"), path
    assert sandbox.as_agent(view) == shell(confined, view) == before
    assert not (project / ".gemini").exists()
    for folder in ".", ".deps/library", "vendor/nested":
        assert not fails(confined, f"git -C {folder} commit -qm More --allow-empty")


@pytest.mark.parametrize(
    ("folder", "script"),
    [
        (".git", "echo ../other > .git/commondir"),
        (".git", "echo ../other > f; mv f .git/commondir; chmod 0 .git"),
        ("nested/.git", "while :; do ln -sf ../../f nested/.git/commondir; done"),
    ],
)
def test_a_server_that_points_git_at_other_hooks_is_killed_and_undone(
    sandbox, daemon, folder, script
):
    project = new_project(sandbox, "git init -q nested")
    confined = prying(sandbox, daemon, project, files=FILES)
    first = pid_of(confined)
    failed = confined.call("run", {"code": f"os.system({f'{script}; sleep 120'!r})"})
    assert f"{project}/{folder}/commondir" in failed["error"]["message"]
    assert sandbox.as_agent(f"cd {project}/{folder}/..; git rev-parse --git-common-dir") == ".git"
    assert first != pid_of(confined) == pid_of(confined)


@pytest.mark.parametrize("in_worktree", [False, True])
def test_in_a_subfolder_git_works_on_the_whole_checkout(sandbox, daemon, in_worktree):
    top = new_project(sandbox)
    if in_worktree:
        sandbox.as_agent(f"git -C {top} worktree add -q {top}-tree")
        top = top.with_name(f"{top.name}-tree")
    sandbox.as_agent(f"cd {top}; mkdir -p a/b; touch .env a/b/.env .mcp.json")
    confined = prying(sandbox, daemon, top / "a/b", files=FILES | {"hide": [f"{PROJECT}/.env"]})
    work = (
        "git checkout -qB side; touch f ../../g; git add f ../../g; git commit -qm Both;"
        "git log -1 --format=%an --name-only; git checkout -q -; ls ../.."
    )
    assert shell(confined, work) == shell(prying(sandbox, daemon, top / "a/b"), work)
    assert not fails(confined, work)
    for script in (
        *("cat .env", "cat ../../.env", "touch ../../.mcp.json", "echo > ../../../x"),
        "touch $(git rev-parse --git-path hooks)/pre-commit",
    ):
        assert fails(confined, script), script


def test_a_session_inside_a_harnesss_folder_does_not_open_the_rest_of_it(sandbox, daemon):
    project = new_project(sandbox, "mkdir -p .claude/skills/a")
    confined = prying(sandbox, daemon, project / ".claude/skills/a", files=FILES)
    assert not fails(confined, "touch x") and fails(confined, "touch ../../settings.json")


def test_removing_another_worktree_is_no_reason_for_a_restart(sandbox, daemon):
    project = new_project(sandbox, "git worktree add -q $PWD-tree")
    confined = prying(sandbox, daemon, project, files=FILES)
    first = pid_of(confined)
    sandbox.as_agent(f"git -C {project} worktree remove {project}-tree")
    assert pid_of(confined) == first


def test_another_users_repository_above_the_project_is_not_opened(sandbox, daemon):
    top = new_project(sandbox, "mkdir app; touch file")
    os.chown(top / ".git", SERVER.uid, SERVER.uid)
    confined = prying(sandbox, daemon, top / "app", files=FILES)
    assert not fails(confined, "touch x") and fails(confined, "cat ../file")


def test_a_baseline_is_not_widened_by_a_checkout_above_the_workspace(start_daemon, scratch):
    (work := new_checkout(scratch / "checkout") / "work").mkdir()
    (baseline := scratch / "baseline.json").write_text(
        json.dumps({"confinement": {"files": FILES}})
    )
    daemon = start_daemon("--workdir", work, "--baseline", baseline)
    daemon.add("prying", command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
    confined = daemon.harness("prying", "http")
    assert not fails(confined, "touch x") and fails(confined, "touch ../x")


def test_a_checkout_that_is_the_agents_home_is_not_opened(sandbox, daemon):
    sandbox.as_agent("git init -q ~; mkdir ~/notes")
    confined = prying(sandbox, daemon, f"{sandbox.agent_home}/notes", files=FILES)
    assert not fails(confined, "touch x") and fails(confined, "cat ../.bashrc")


def test_a_repository_is_protected_while_its_head_is_put_aside(sandbox, daemon):
    project = new_project(sandbox, "mv .git/HEAD .git/aside")
    assert fails(prying(sandbox, daemon, project, files=FILES), "touch .git/hooks/pre-commit")


@pytest.mark.parametrize("folder", [".git", "src"])
def test_it_does_not_start_while_it_could_reopen_what_is_protected(sandbox, daemon, folder):
    project = new_project(sandbox, "mkdir src; touch src/key")
    server = prying(sandbox, daemon, project).server
    sandbox.as_agent(f"chmod 0 {project}/{folder}")
    confine(daemon, server, files=FILES | {"hide": [f"{PROJECT}/src/key"]})
    assert f"{project}/{folder}" in daemon.check(server)["message"]


def test_a_path_that_its_user_cannot_reach_is_no_reason_for_a_restart(sandbox, daemon):
    (closed := new_project(sandbox) / "closed").mkdir(0o700)
    (closed / "listed").touch()
    (closed / "hidden").touch()
    files = FILES | {"read": [f"{closed}/listed"], "hide": [f"{closed}/hidden"]}
    confined = prying(sandbox, daemon, closed.parent, files=files)
    assert pid_of(confined) == pid_of(confined)
    closed.chmod(0o755)
    assert fails(confined, "cat closed/hidden")


def test_a_protected_path_can_be_listed_as_writable(sandbox, daemon):
    project = new_project(sandbox)
    confined = prying(sandbox, daemon, project, files={"write": [PROJECT, f"{PROJECT}/.git/hooks"]})
    assert not fails(confined, "touch .git/hooks/pre-commit")
    assert fails(confined, "git config core.fsmonitor x")


def test_a_repository_that_is_listed_beside_the_project_is_protected_too(sandbox, daemon):
    project, other = new_project(sandbox), new_project(sandbox)
    confined = prying(sandbox, daemon, project, files={"write": [PROJECT, str(other)]})
    assert not fails(confined, f"touch {other}/file")
    assert fails(confined, f"touch {other}/.git/hooks/pre-commit")


def test_a_worktree_brings_its_git_folder_but_not_the_main_checkout(sandbox, daemon):
    tree = sandbox.workspace / new_name("tree")
    main = new_project(sandbox, f"git worktree add -q {tree}; touch private")
    confined = prying(sandbox, daemon, tree, files=FILES)
    assert shell(confined, "touch f; git add f; git commit -qm F; git log -1 --format=%s") == "F"
    for script in (
        *(f"cat {main}/private", f"touch {main}/.git/hooks/pre-commit", "echo gitdir: x > .git"),
        f"echo x > {main}/.git/worktrees/{tree.name}/commondir",
    ):
        assert fails(confined, script), script


def test_a_forged_worktree_brings_nothing(sandbox, daemon):
    main, forged = new_project(sandbox), sandbox.workspace / new_name("forged")
    sandbox.as_agent(f"mkdir {forged}; echo gitdir: {main}/.git > {forged}/.git")
    assert fails(prying(sandbox, daemon, forged, files=FILES), f"cat {main}/.git/HEAD")


def test_the_agents_home_and_what_is_above_it_are_no_project(sandbox, daemon):
    for folder in sandbox.agent_home, sandbox.root, "/":
        confined = prying(sandbox, daemon, folder, files=FILES)
        assert shell(confined, "pwd") == str(folder)
        assert fails(confined, f"cat {sandbox.agent_home}/.bashrc") and fails(confined, "touch x")


def test_the_nearest_listed_path_decides(sandbox, daemon):
    project = new_project(sandbox, "mkdir -p docs/drafts")
    files = {
        "write": [str(project), f"{project}/docs/drafts"],
        "read": [f"{project}/.git", f"{project}/docs"],
    }
    confined = prying(sandbox, daemon, project, files=files)
    assert not fails(confined, "git log; touch file docs/drafts/file")
    for script in "touch .git/x", "touch docs/x", "mv .git x":
        assert fails(confined, script) and not fails(prying(sandbox, daemon, project), script)


def test_a_hidden_path_is_neither_read_nor_written(sandbox, daemon):
    layout = "mkdir -p src/keys; echo secret | tee .env src/keys/a target; ln -s target link"
    project = new_project(sandbox, layout)
    hide = [f"{PROJECT}/.env", f"{project}/src/keys", f"{PROJECT}/link"]
    confined = prying(sandbox, daemon, project, files=FILES | {"hide": hide})
    for script in (
        *("cat .env", "echo x > .env", "rm .env", "mv .env x", "ln .env x", "cat link"),
        *("ls src/keys", "cat src/keys/a", "chmod 777 src/keys", "touch src/keys/b", "mv src x"),
    ):
        assert fails(confined, script), script
    assert "secret" not in shell(confined, "grep -rs secret . || true")
    assert pry(confined, "open('f', 'w'); os.rename('f', 'src/f')") == "done"
    assert sandbox.as_agent(f"cat {project}/.env") == "secret"


@pytest.mark.parametrize(
    ("change", "script"),
    [
        # The second edit gets the number of the first inode again, unless that is held.
        ("sed -i s/a/b/ .env; sed -i s/b/c/ .env", "cat .env"),
        ("echo secret > later", "cat later"),
        ("git config user.name Other", "echo x >> .git/config"),
        ("echo {} > .mcp.json", "echo x > .mcp.json"),
        ("git clean -qfd -e .env", "mkdir -p .claude; touch .claude/settings.json"),
        ("mv .git old; git init -q", "touch .git/hooks/pre-commit"),
    ],
)
def test_what_is_created_or_replaced_is_closed_before_the_next_call(
    sandbox, daemon, change, script
):
    project = new_project(sandbox, "echo a > .env")
    hide = [f"{PROJECT}/.env", f"{PROJECT}/later"]
    confined = prying(sandbox, daemon, project, files=FILES | {"hide": hide})
    first = pid_of(confined)
    sandbox.as_agent(f"cd {project}; echo b >> .env; touch other; git add other")
    assert pid_of(confined) == first
    sandbox.as_agent(f"cd {project}; {change}")
    assert fails(confined, script)
    assert first != pid_of(confined) == pid_of(confined)


def test_a_call_through_the_bridge_does_not_rely_on_the_look_for_the_one_before(sandbox, daemon):
    project = new_project(sandbox, "echo a > .env")
    server = prying(sandbox, daemon, project, files=FILES | {"hide": [f"{PROJECT}/.env"]}).server
    confined = daemon.harness(server["name"])
    for _ in range(3):
        first = pid_of(confined)
        assert pid_of(confined) == first
        sandbox.as_agent(f"cd {project}; sed -i s/a/aa/ .env")
        assert fails(confined, "cat .env")
        assert pid_of(confined) != first


def test_a_listed_path_that_is_created_or_replaced_is_reached_at_the_next_call(sandbox, daemon):
    base = new_project(sandbox, "mkdir out; echo old > file")
    files = {"read": [f"{base}/file", f"{base}/later"], "write": [f"{base}/out", f"{base}/new"]}
    free, confined = prying(sandbox, daemon, base), prying(sandbox, daemon, base, files=files)
    assert shell(confined, "cat file") == "old"
    assert fails(confined, "mkdir new")
    for change, script in (
        ("sed -i s/old/new/ file", "cat file"),
        ("rm -r out; mkdir out", "touch out/f; ls out"),
        ("echo here > later", "cat later"),
        ("mkdir new", "touch new/f; ls new"),
    ):
        sandbox.as_agent(f"cd {base}; {change}")
        assert not fails(confined, script), change
        assert shell(confined, script) == shell(free, script)


def test_a_path_that_it_may_write_anyway_is_no_reason_for_a_restart(sandbox, daemon):
    project = new_project(sandbox)
    confined = prying(sandbox, daemon, project, files={"write": [PROJECT, f"{project}/out"]})
    first = pid_of(confined)
    assert not fails(confined, "mkdir out")
    assert pid_of(confined) == first


def test_a_folder_that_is_listed_with_a_slash_is_made(sandbox, daemon):
    folder = sandbox.workspace / new_name("data") / "deep"
    assert not fails(prying(sandbox, daemon, files={"write": [f"{folder}/"]}), f"touch {folder}/f")
    assert (folder / "f").exists()


def test_a_server_cannot_choose_its_next_project_through_a_link(sandbox, daemon):
    base = new_project(sandbox, "mkdir app")
    confined = prying(sandbox, daemon, base / "app", files={"write": [PROJECT, str(base)]})
    assert pid_of(confined).isdecimal()
    sandbox.as_agent(f"cd {base}; rmdir app; ln -s {sandbox.servers} app")
    confine(daemon, confined.server, files={"write": [str(base), PROJECT]})
    assert "through a link" in daemon.check(confined.server)["message"]
