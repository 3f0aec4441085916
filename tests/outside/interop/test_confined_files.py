"""Real programs do under a file limit what they do without one."""

from tests.support.checkouts import git, new_checkout
from tests.support.daemon import BIN
from tests.support.file_limits import PROJECT, prying, shell
from tests.support.harness import text_of
from tests.support.users import confine, needs_root, open_sandbox

pytestmark = needs_root

PROGRAM = """
import java.nio.file.Files;

class Temporary {
    public static void main(String[] arguments) throws Exception {
        var file = Files.writeString(Files.createTempFile("paddock", null), "written");
        System.out.print(file.getParent() + " " + Files.readString(file));
        Files.delete(file);
    }
}
"""


def test_java_has_its_temporary_files():
    with open_sandbox() as sandbox, sandbox.daemon() as daemon:
        (sandbox.workspace / "Temporary.java").write_text(PROGRAM)
        for limits in {}, {"files": {"read": [PROJECT]}}:
            assert shell(prying(sandbox, daemon, **limits), "java Temporary.java") == "/tmp written"


def test_the_git_server_works_from_a_subfolder(daemon, scratch):
    results = []
    for name in "free", "confined":
        app = new_checkout(scratch / name)
        (app / "src").mkdir()
        (app / "top.txt").write_text("top")
        server = daemon.add(name, command=str(BIN / "mcp-server-git"))
        daemon.put_settings(server, cwd=str(app / "src"))
        if name == "confined":
            confine(daemon, server, files={"write": [PROJECT]})
        harness = daemon.harness(name, "http")
        for tool, arguments in (
            ("git_create_branch", {"branch_name": "side"}),
            ("git_checkout", {"branch_name": "side"}),
            ("git_add", {"files": ["top.txt"]}),
            ("git_commit", {"message": "Add it"}),
            ("git_checkout", {"branch_name": "main"}),
            ("git_status", {}),
        ):
            reply = harness.call(tool, {"repo_path": str(app), **arguments})
            assert not reply["result"].get("isError"), reply
        assert not (app / "top.txt").exists()
        results.append((text_of(reply), git(app, "show", "side:top.txt")))
    assert results[0] == results[1]
