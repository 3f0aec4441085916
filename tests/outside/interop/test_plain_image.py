"""The recipe for an image without systemd, run as docs/images.md gives it.

The image is a mount namespace, in which this machine's system folders are covered by copies.
"""

import ast
import contextlib
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import prepared, warm
from tests.support.daemon import SERVERS
from tests.support.family import Family
from tests.support.paths import CHECKOUT
from tests.support.users import FIRST_UID, PYTHON, SYSTEM_PATH, needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.timeout(600)]

# The machine may have no /workspace to cover.
WORKSPACE = "/srv"
KEPT = ("/etc", "/home", "/opt", "/usr/local/bin", "/usr/local/lib", "/var/lib", WORKSPACE)
KEY = "kT9x2LmQ7vB4nR8sW1zY"


def recipe():
    section = (CHECKOUT / "docs/images.md").read_text().split("\n## Without systemd")[1]
    return re.findall(r"(?s)```sh\n(.*?)```", section.replace("/workspace", WORKSPACE))[:2]


def prepare_command():
    manual = (CHECKOUT / "docs/images.md").read_text().replace("/workspace", WORKSPACE)
    return re.search(r"(?m)^paddock prepare .*", manual)[0]


def within(image, script):
    mounts = [f"mount --bind {image}{place} {place}" for place in KEPT]
    return ["sh", "-ec", "\n".join([*mounts, f"PATH={SYSTEM_PATH}:/usr/sbin", script])]


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory(prefix="paddock-") as folder:
        for place in KEPT:
            Path(folder + place).mkdir(parents=True)
        copies = (
            f"cp -a /etc/. {folder}/etc; cp -R {SERVERS}/. {folder}/opt; chmod -R a+rX {folder}/opt"
        )
        subprocess.run(["sh", "-ec", copies], check=True)
        build = within(folder, f"useradd --no-log-init --create-home agent\n{recipe()[0]}")
        subprocess.run(["unshare", "--mount", *build], cwd=CHECKOUT, check=True)
        yield Path(folder)


class Sandbox:
    """The image, booted with an empty state directory and no network."""

    def __init__(self, process):
        self.process = process
        (self.first,) = eventually(psutil.Process(process.pid).children)
        eventually(Path(f"/proc/{self.first.pid}/root/run/paddock/endpoints.json").exists)

    def attempt(self, *command, user="root"):
        enter = ["nsenter", f"--target={self.first.pid}", "--all", f"--wdns={WORKSPACE}"]
        become = ["setpriv", "--init-groups", f"--reuid={user}", f"--regid={user}"]
        env = {"PATH": SYSTEM_PATH, "API_KEY": KEY}
        return subprocess.run([*enter, *become, *command], capture_output=True, text=True, env=env)

    def output(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@contextlib.contextmanager
def booted(image, init=""):
    (image / "opt/start").write_text(recipe()[1])
    # As in a container, /run is part of the root filesystem.
    shutil.rmtree(image / "run", ignore_errors=True)
    (image / "run").mkdir()
    fresh = f"mount --bind {image}/run /run; mount -t tmpfs shm /dev/shm; ip link set lo up"
    script = f"{fresh}; exec {init} sh /opt/start"
    boot = ["unshare", "--pid", "--net", "--kill-child", "--mount-proc", *within(image, script)]
    with subprocess.Popen(boot, env={"PATH": SYSTEM_PATH}) as process:
        try:
            yield Sandbox(process)
        finally:
            process.kill()
            shutil.rmtree(image / "var/lib/paddock", ignore_errors=True)


@pytest.mark.parametrize("init", ["", "tini --"], ids=["as process 1", "under tini"])
def test_the_recipe_gives_a_sandbox_that_works_and_ends_cleanly(image, init):
    family = Family(image / "opt/witness", PYTHON, Path("/opt"))

    def agents_call(server, code):
        arguments = json.dumps({"code": f"import os, pwd; {code}"})
        return output("paddock", "call", server, "run", arguments, user="agent")

    with booted(image, init) as sandbox:
        first, attempt, output = sandbox.first, sandbox.attempt, sandbox.output
        prying = [PYTHON, "/opt/prying.py"]
        output("paddock", "add", "plain", "--", *family.prefix[:3], "/opt/witness", *prying)
        output("paddock", "add", "keyed", "--env", "API_KEY", "--", *prying)

        who = "result = pwd.getpwuid(os.getuid()).pw_name, os.getcwd()"
        assert agents_call("plain", who) == str(("agent", WORKSPACE))
        name, home = ast.literal_eval(agents_call("keyed", who))
        uid = int(name.removeprefix("paddock-"))
        assert uid in (FIRST_UID, FIRST_UID + 1)
        assert output("getent", "passwd", name).split(":")[5] == home
        assert agents_call("keyed", "result = os.getenv('API_KEY')") == "[redacted:API_KEY]"
        for closed in home, "/dev/shm/paddock", "/run/paddock/control.token":
            assert "Permission denied" in attempt("cat", closed, user="agent").stderr

        token = output("cat", "/run/paddock/control.token")
        search = [
            "grep",
            "-rqF",
            "--devices=skip",
            f"--regexp={token}",
            image / "run",
            image / "var",
        ]
        assert subprocess.run(search).returncode == 1

        orphan = output("sh", "-c", "sleep 0.1 >/dev/null & echo $!", user="agent")
        eventually(lambda: not Path(f"/proc/{first.pid}/root/proc/{orphan}").exists())

        assert not family.is_gone()
        first.terminate()
        assert sandbox.process.wait(30) == 0
        assert family.is_gone()
        assert family.notes.pop() == "goodbye"


def test_a_prepared_image_lists_with_no_process_and_calls_with_no_registry(image):
    (image / "opt/servers.json").write_text(prepared.export(WORKSPACE))
    shutil.copy(CHECKOUT / "tests/outside/boot/converse.py", image / "opt")
    shutil.copytree(warm.mounts()[warm.PLACE] / "bin", image / "usr/local/bin", dirs_exist_ok=True)
    build = within(image, f"cd /opt; {prepare_command()}")
    subprocess.run(["unshare", "--mount", *build], check=True)

    with booted(image) as sandbox:

        def converse(server, *steps):
            command = PYTHON, "/opt/converse.py", server, json.dumps(steps), WORKSPACE
            return json.loads(sandbox.output(*command))

        prepared.verify(converse, lambda line: sandbox.output("sh", "-c", line), WORKSPACE)
