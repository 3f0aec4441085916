"""Debian's PostgreSQL on a loopback port, where the role `app` needs its password."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import eventually

PASSWORD = "Zr7uQ2mXp9Lw4vTb"


@contextlib.contextmanager
def postgres(host="127.0.0.1"):
    """Gives the port. Needs root, since the server runs as `nobody`."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    with tempfile.TemporaryDirectory(prefix="paddock-") as folder, socket.socket() as reservation:
        # A bound socket that never listens keeps others off the port.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = str(reservation.getsockname()[1])
        shutil.chown(folder, "nobody")
        Path(folder, "password").write_text(PASSWORD)
        Path(folder, "password").chmod(0o644)
        options = {"user": "nobody", "cwd": folder, "env": {}, "stdout": subprocess.DEVNULL}
        create = ["--no-sync", "--username=app", "--pwfile=password", "--auth=scram-sha-256", "db"]
        subprocess.run([programs / "initdb", *create], check=True, **options)
        Path(folder, "db/pg_hba.conf").write_text("host all all samenet scram-sha-256\n")
        address = ["-h", host, "-p", port]
        command = [programs / "postgres", "-D", "db", "-F", "-k", "", *address]
        with subprocess.Popen(command, **options) as server:
            try:
                probe = [programs / "pg_isready", "-q", *address]
                eventually(lambda: subprocess.run(probe).returncode == 0)
                yield int(port)
            finally:
                server.send_signal(signal.SIGQUIT)
