"""Java, which ignores TMPDIR, does under a file limit what it does without one."""

from tests.support.file_limits import PROJECT, prying, shell
from tests.support.users import needs_root, open_sandbox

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
