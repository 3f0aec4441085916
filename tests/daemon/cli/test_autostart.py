"""`autostart` gives a person's own daemon a user unit, and the bridge's error names it."""

import os
import subprocess

from tests.support.daemon import BIN


def test_systemd_accepts_the_unit_and_finds_it_enabled(paddock, tmp_path, monkeypatch):
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "PATH": "/usr/bin:/100% a"}
    unit = tmp_path / ".config/systemd/user/paddock.service"
    link = unit.parent / "default.target.wants/paddock.service"
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for _ in range(2):
        paddock("autostart", env=env)
    verify = ["systemd-analyze", "--user", "--man=no", "verify", unit]
    done = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "paddock.service" not in done.stderr, done.stderr
    assert '"PATH=/usr/bin:/100%% a"' in link.read_text()

    paddock("autostart", "--off", env=env)
    assert not (unit.exists() or link.is_symlink())


def test_the_bridge_names_it_when_no_daemon_runs(tmp_path):
    bridge = [BIN / "paddock-connect", "time", "--runtime-dir", tmp_path]
    done = subprocess.run(bridge, input="", capture_output=True, text=True)
    assert "`paddock autostart`" in done.stderr
