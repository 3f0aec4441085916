"""The files by which a server comes to trust the broker."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from paddock_supervisor.egress import variables
from paddock_supervisor.egress.variables import trusting

KILLED = """
import os, pathlib, sys
from paddock_supervisor.egress import variables
variables._PARENT = pathlib.Path(sys.argv[1])
with variables.trusting(b"", {}):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def parent(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "_PARENT", tmp_path)


def test_what_a_killed_daemon_left_is_removed_and_nothing_else(tmp_path):
    with trusting(b"living", {}) as living:
        before = set(tmp_path.iterdir())
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        (abandoned,) = set(tmp_path.iterdir()) - before
        (tmp_path / "paddock-trust-unfinished").mkdir(0o700)
        (tmp_path / "elsewhere").mkdir(0o755)
        (tmp_path / "paddock-trust-link").symlink_to("elsewhere")
        before = set(tmp_path.iterdir())
        with trusting(b"next", {}):
            pass
        assert set(tmp_path.iterdir()) == before - {abandoned}
        assert Path(living.variables["NODE_EXTRA_CA_CERTS"]).read_bytes() == b"living"


def test_of_a_named_file_only_certificates_are_kept_and_only_so_much_is_read(tmp_path, authority):
    certificate, named = authority.cert_pem.bytes(), tmp_path / "named.pem"
    named.write_bytes(authority.private_key_pem.bytes() + certificate)
    os.truncate(named, 200 << 20)
    tracemalloc.start()
    with trusting(b"broker", {"NODE_EXTRA_CA_CERTS": str(named)}) as trust:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        extra = Path(trust.variables["NODE_EXTRA_CA_CERTS"])
        assert extra.read_bytes() == certificate + b"broker"
    assert peak < 20 << 20
