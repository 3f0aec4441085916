"""A package is resolved and installed once, and then runs with no launcher and no registry."""

from tests.support.daemon import data
from tests.support.package_registry import evaluate, versions


def test_a_newer_release_changes_nothing_and_the_registry_is_not_needed(daemon, registry, launcher):
    registry.publish(launcher, "helper", "1.0.0")
    registry.publish(launcher, "notes", "1.0.0", needs={"helper": "1"})
    server = daemon.add("notes", command=launcher, args=["notes", "--flag", "a b"])
    run = data(daemon.api.post("runs", json={}), 201)

    harness = daemon.harness("notes")
    assert versions(harness) == {"notes": "1.0.0", "helper": "1.0.0"}
    argv = evaluate(harness, "process.argv.slice(1)" if launcher == "npx" else "sys.argv")
    assert argv[0].startswith(f"{daemon.home}/paddock-packages/")
    assert argv[1:] == ["--flag", "a b"]
    pid = evaluate(harness, "process.pid" if launcher == "npx" else "os.getpid()")
    assert daemon.status(server)["pid"] == pid
    assert daemon.get(server) == server
    assert len(daemon.events("package.installed")) == 1
    daemon.api.delete(f"runs/{run['id']}")

    registry.publish(launcher, "helper", "1.1.0")
    registry.publish(launcher, "notes", "1.1.0", needs={"helper": "1"})
    registry.requests.clear()
    daemon.reboot()
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0", "helper": "1.0.0"}
    assert registry.requests == []
