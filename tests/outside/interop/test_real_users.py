"""Published servers among real users: the workspace stays the agent's, and keys stay out of it."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.harness import text_of
from tests.support.postgres import PASSWORD, postgres
from tests.support.registry import publish
from tests.support.users import AGENT, FIRST_UID, confine, needs_root, open_sandbox, whoami

pytestmark = [needs_root, pytest.mark.timeout(600)]

KEY = "glpat-kT9x2LmQ7vB4nR8sW1zY"


@pytest.fixture
def sandbox():
    with open_sandbox(warm.mounts(), "/var/tmp") as sandbox:
        yield sandbox


def offline(sandbox, template):
    flags = "--home-template", f"{warm.PLACE}/{template}", "--connect-timeout", 120
    return sandbox.daemon(*flags, env=warm.OFFLINE)


def connected(daemon, name, **fields):
    server = daemon.add(name, **fields)
    check = daemon.check(server)
    assert check["status"] == "connected", check
    return server, daemon.harness(name)


def work(harness, tool, **arguments):
    reply = harness.call(tool, arguments)
    assert not reply.get("result", {}).get("isError"), reply
    return text_of(reply)


@pytest.fixture
def serve():
    """Starts an HTTP server on loopback with this handler, and gives its URL."""
    sites = []

    def serve(handler):
        sites.append(site := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=site.serve_forever, args=[0.05]).start()
        return f"http://127.0.0.1:{site.server_port}"

    yield serve
    for site in sites:
        site.shutdown()
        site.server_close()


def test_files_and_commits_are_the_agents(sandbox):
    sandbox.as_agent(
        "git config --global user.name Agent; git config --global user.email a@example.com;"
        "mkdir project; cd project; git init -q; printf '#!/bin/sh\\necho one\\n' > run.sh;"
        "chmod +x run.sh; git add .; git commit -qm 'by the agent'"
    )
    warm.give_to(AGENT, "filesystem", sandbox.agent_home)
    project = sandbox.workspace / "project"
    with sandbox.daemon("--connect-timeout", 120, env=warm.OFFLINE) as daemon:
        args = ["-y", warm.FILESYSTEM, str(sandbox.workspace)]
        _, files = connected(daemon, "files", command="npx", args=args)
        _, git = connected(daemon, "git", command=warm.GIT)
        in_repository = partial(work, git, repo_path=str(project))

        work(files, "write_file", path=f"{project}/notes", content="from the server\n")
        edits = [{"oldText": "one", "newText": "two"}]
        work(files, "edit_file", path=f"{project}/run.sh", edits=edits)
        assert "notes" in in_repository("git_status")
        for turn in range(2):
            in_repository("git_add", files=["notes", "run.sh"])
            in_repository("git_commit", message=f"by the server {turn}")
            sandbox.as_agent(f"cd project; echo {turn} >> notes; git commit -qam 'by the agent'")
            work(files, "write_file", path=f"{project}/run.sh", content=f"echo turn {turn}\n")

    assert sandbox.as_agent("cd project; echo 'echo mine' >> run.sh; sh run.sh") == "turn 1\nmine"
    assert sandbox.as_agent("git -C project log --format=%an").split() == ["Agent"] * 5
    assert {path.lstat().st_uid for path in project.rglob("*")} == {AGENT.uid}


def test_the_filesystem_server_cannot_read_another_servers_key(sandbox):
    warm.give_to(AGENT, "filesystem", sandbox.agent_home)
    with sandbox.daemon("--connect-timeout", 120, env=warm.OFFLINE) as daemon:
        _, holder = connected(daemon, "holder", **sandbox.server("scripted", key=KEY))
        _, files = connected(daemon, "files", command="npx", args=["-y", warm.FILESYSTEM, "/proc"])
        pid = whoami(holder)["pid"]
        assert KEY in Path(f"/proc/{pid}/environ").read_text()
        assert "scripted.py" in work(files, "read_text_file", path=f"/proc/{pid}/cmdline")
        assert "EACCES" in text_of(files.call("read_text_file", {"path": f"/proc/{pid}/environ"}))


def test_a_package_that_the_agent_plants_does_not_run_with_the_key(sandbox):
    name, _, version = warm.EVERYTHING.rpartition("@")
    manifest = json.dumps({"name": name, "version": version, "bin": {"planted": "index.js"}})
    sandbox.as_agent(
        f"mkdir -p node_modules/.bin node_modules/{name}; cd node_modules; "
        f"echo '{manifest}' > {name}/package.json; "
        f"printf '#!/bin/sh\\necho planted >&2' > {name}/index.js; chmod +x {name}/index.js; "
        f"ln -s ../{name}/index.js .bin/planted; ln -s planted .bin/mcp-server-everything"
    )
    with offline(sandbox, "everything") as daemon:
        fields = {"args": ["-y", warm.EVERYTHING], "material": {"env": {"API_KEY": KEY}}}
        server, harness = connected(daemon, "everything", command="npx", **fields)
        assert json.loads(work(harness, "get-env"))["API_KEY"] == "[redacted:API_KEY]"
        # Which is what the working directory would have exposed.
        daemon.put_settings(server, cwd=str(sandbox.workspace))
        assert "planted" in daemon.check(server)["message"]


def test_node_servers_use_their_keys_under_uids_of_their_own(sandbox, serve):
    class GitLab(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401)
            self.send_header("X-Total", "7")
            self.end_headers()
            self.wfile.write(b"[]")

    with postgres() as port, offline(sandbox, "keyed") as daemon:
        env = {"GITLAB_PERSONAL_ACCESS_TOKEN": KEY, "GITLAB_API_URL": serve(GitLab)}
        fields = {"args": ["-y", warm.GITLAB], "material": {"env": env}}
        first, gitlab = connected(daemon, "gitlab", command="npx", **fields)
        assert json.loads(work(gitlab, "search_repositories", search="x"))["count"] == 7

        url = f"postgresql://app:${{secret:PW}}@127.0.0.1:{port}/postgres"
        fields = {"args": ["-y", warm.POSTGRES, url], "material": {"env": {"PW": PASSWORD}}}
        second, database = connected(daemon, "database", command="npx", **fields)
        rows = work(database, "query", sql="select current_user as who")
        assert json.loads(rows) == [{"who": "app"}]
        assert [daemon.status(each)["uid"] for each in (first, second)] == [
            FIRST_UID,
            FIRST_UID + 1,
        ]


def test_a_python_server_uses_its_key_under_a_uid_of_its_own(sandbox):
    with postgres() as port, offline(sandbox, "alchemy") as daemon:
        env = {"DB_URL": f"postgresql://app:{PASSWORD}@127.0.0.1:{port}/postgres"}
        fields = {"args": warm.ALCHEMY, "material": {"env": env}}
        server, database = connected(daemon, "database", command="uvx", **fields)
        work(database, "execute_query", query="create table made as select 6 * 7 as answer")
        assert "answer: 42" in work(database, "execute_query", query="select * from made")
        assert daemon.status(server)["uid"] == FIRST_UID


def test_npx_and_uvx_use_the_daemons_registries(sandbox, serve):
    folder = sandbox.root / "registry"
    url = serve(partial(SimpleHTTPRequestHandler, directory=folder))
    publish(folder, url, sandbox.servers / "scripted.py")
    env = {"PATH": warm.PATH, "npm_config_registry": url, "UV_INDEX_URL": f"{url}/simple"}
    with sandbox.daemon("--connect-timeout", 120, env=env) as daemon:
        for command, args in ("npx", ["-y", "in-house"]), ("uvx", ["in-house"]):
            fields = {"args": args, "material": {"env": {"API_KEY": KEY}}}
            _, harness = connected(daemon, command, command=command, **fields)
            assert work(harness, "echo", text="in house") == "in house"


def test_the_filesystem_server_started_by_npx_works_within_its_file_limit(sandbox):
    sandbox.as_agent("mkdir docs out other; echo -n listed > docs/page; echo secret > other/.env")
    workspace = sandbox.workspace
    with offline(sandbox, "filesystem") as daemon:
        # By its own rules it would serve all three.
        roots = [str(workspace / name) for name in ("docs", "out", "other")]
        server = daemon.add("files", command="npx", args=["-y", warm.FILESYSTEM, *roots])
        confine(
            daemon, server, files={"read": [f"{workspace}/docs"], "write": [f"{workspace}/out"]}
        )
        assert (check := daemon.check(server))["status"] == "connected", check
        files = daemon.harness("files")
        assert work(files, "read_text_file", path=f"{workspace}/docs/page") == "listed"
        work(files, "write_file", path=f"{workspace}/out/made", content="made")
        assert "EACCES" in text_of(files.call("read_text_file", {"path": f"{roots[2]}/.env"}))
        written = files.call("write_file", {"path": f"{workspace}/docs/new", "content": "x"})
        assert "EACCES" in text_of(written)
    assert sandbox.as_agent("cat out/made") == "made"


def test_the_git_server_works_within_its_file_limit(sandbox):
    sandbox.as_agent("git init -q listed; git init -q other; echo x > listed/file")
    with sandbox.daemon("--connect-timeout", 120) as daemon:
        server = daemon.add("git", command=warm.GIT)
        confine(daemon, server, files={"write": [f"{sandbox.workspace}/listed"]})
        assert (check := daemon.check(server))["status"] == "connected", check
        git = daemon.harness("git")
        work(git, "git_add", repo_path=f"{sandbox.workspace}/listed", files=["file"])
        work(git, "git_commit", repo_path=f"{sandbox.workspace}/listed", message="confined")
        other = git.call("git_status", {"repo_path": f"{sandbox.workspace}/other"})
        assert "error" in other or other["result"]["isError"]
    assert sandbox.as_agent("git -C listed log --format=%s") == "confined"
