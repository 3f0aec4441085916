"""Release 0.2, from the repository's history."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from tests.support.paths import CHECKOUT

_COMMIT = "979b4b3"
_PACKAGES = ("agent", "supervisor", "protocol")


@contextlib.contextmanager
def earlier_release():
    """Gives the variables with which `paddock` and `paddock-connect` run that release."""
    with tempfile.TemporaryDirectory(prefix="paddock-") as folder:
        archive = subprocess.check_output(["git", "archive", _COMMIT, *_PACKAGES], cwd=CHECKOUT)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        Path(folder).chmod(0o755)
        yield {"PYTHONPATH": ":".join(f"{folder}/{each}" for each in _PACKAGES)}
