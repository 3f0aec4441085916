"""Where one user runs everything, a file limit still keeps a server from Paddock's own files."""

from tests.support.daemon import SERVERS
from tests.support.file_limits import fails
from tests.support.seccomp import without
from tests.support.users import PYTHON, confine


def test_a_listed_folder_does_not_open_paddocks_files_within_it(start_daemon, scratch):
    (kept := scratch / "kept").mkdir(0o700)
    (kept / "mirror").mkdir(0o700)
    (kept / "packages").mkdir(0o711)
    daemon = start_daemon(
        *("--state-dir", kept / "state", "--mirror", kept / "mirror/servers.json"),
        *("--server-homes", kept / "homes", "--server-packages", kept / "packages"),
    )
    sessions = []
    for name in "other", "confined":
        server = daemon.add(name, command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
        confine(daemon, server, files={"write": [str(kept), str(daemon.runtime_dir.parent)]})
        sessions.append(daemon.harness(name, "http"))
        assert not fails(sessions[-1], f"touch ~/{name} $TMPDIR/x {kept}/{name}")
    daemon.add("free", command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
    free, confined = daemon.harness("free", "http"), sessions[-1]
    (others_file,) = kept.glob("homes/*/home/other")
    for script in (
        *(f"cat {daemon.runtime_dir}/control.token", f"test -S {daemon.runtime_dir}/control.sock"),
        *(f"ls {kept}/state/*", f"cat {others_file}", f"touch {kept}/packages/x"),
        *(f"touch {kept}/mirror/servers.json", f"mv {kept}/packages {kept}/moved"),
    ):
        assert fails(confined, script) and not fails(free, script), script


def test_without_mounts_a_limit_that_includes_them_is_refused(start_daemon, scratch):
    daemon = start_daemon(launcher=without("namespaces"))
    server = daemon.add("prying", command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
    (scratch / "data").mkdir()
    confine(daemon, server, files={"write": [str(scratch / "data")]})
    assert fails(daemon.harness("prying", "http"), f"cat {daemon.runtime_dir}/control.token")
    confine(daemon, server, files={"read": [str(daemon.runtime_dir.parent)]})
    assert str(daemon.runtime_dir) in daemon.check(server)["message"]
