"""`make install` into a scratch directory, judged by the tools of systemd."""

import contextlib
import re
import subprocess

import pytest

from tests.support.daemon import Daemon
from tests.support.harness import text_of
from tests.support.paths import CHECKOUT
from tests.support.users import FIRST_UID
from tests.support.waiting import eventually


def output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Staged under DESTDIR, then moved to where it was meant for, as a package manager would."""
    home = tmp_path_factory.mktemp("install")
    prefix, stage = home / "prefix", home / "the stage"
    variables = f"DESTDIR={stage}", f"PREFIX={prefix}", "EXTRAS=otel"
    output_of("make", "-C", CHECKOUT, "install", *variables)
    assert not prefix.exists()
    (stage / prefix.relative_to("/")).rename(prefix)
    return prefix


@pytest.mark.parametrize("program", ["paddock", "paddock-connect", "paddock-mcp"])
def test_the_programs_run_from_their_prefix(prefix, program):
    assert "--runtime-dir" in output_of("env", "-i", prefix / "bin" / program, "--help")


def test_the_otel_extra_is_installed(prefix):
    assert list(prefix.glob("lib/paddock/lib/*/site-packages/opentelemetry/exporter/otlp"))


def test_nothing_installed_names_the_stage(prefix):
    stage = str(prefix.with_name("the stage")).encode()
    files = [path for path in prefix.rglob("*") if path.is_file()]
    assert [path for path in files if stage in path.read_bytes()] == []


def test_the_units_verify(prefix):
    units = sorted((prefix / "lib/systemd/system").iterdir())
    assert len(units) == 3
    assert output_of("systemd-analyze", "verify", "--recursive-errors=no", *units) == ""


def test_the_exposure_is_no_higher_than_the_manual_says(prefix):
    service = prefix / "lib/systemd/system/paddock.service"
    report = output_of("systemd-analyze", "security", "--offline=true", service)
    measured = re.search(r"exposure level for paddock.service: ([\d.]+)", report)
    documented = re.search(r"exposure of \*\*([\d.]+)", (CHECKOUT / "docs/images.md").read_text())
    assert float(measured[1]) <= float(documented[1])


def test_the_accounts_that_the_units_name_are_declared(prefix, scratch):
    (scratch / "etc").mkdir()
    users = prefix / "lib/sysusers.d/paddock.conf"
    plan = output_of("systemd-sysusers", "--dry-run", f"--root={scratch}", users)
    units = "".join(path.read_text() for path in (prefix / "lib/systemd/system").iterdir())
    named = set(re.findall(r"(?i)(?:user|group)=(paddock\S*)", units))
    private = {f"paddock-{uid}" for uid in range(FIRST_UID, FIRST_UID + 64)}
    assert named
    assert named | private == set(re.findall(r"Creating group '(\S+)'", plan))


def test_a_client_activates_the_daemon(scratch):
    daemon = Daemon(scratch)
    daemon.runtime_dir.mkdir()
    sockets = [daemon.runtime_dir / "mcp.sock", daemon.runtime_dir / "control.sock"]
    daemon.launcher = ["systemd-socket-activate", *(f"--listen={path}" for path in sockets)]
    with (
        open(scratch / "daemon.log", "w") as log,
        subprocess.Popen(daemon.command, stderr=log) as daemon.process,
        contextlib.ExitStack() as stack,
    ):
        stack.push(daemon)
        eventually(lambda: daemon.log.count("Listening on") == len(sockets))
        inodes = [path.stat().st_ino for path in sockets]
        assert not (daemon.runtime_dir / "endpoints.json").exists()

        listing = daemon.cli("list")
        assert listing.returncode == 0, listing.stderr
        daemon.reconnect()
        daemon.add_scripted()
        assert text_of(daemon.harness().call("echo", {"text": "activated"})) == "activated"
    assert [path.stat().st_ino for path in sockets] == inodes
