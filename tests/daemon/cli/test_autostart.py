"""`autostart` gives a person's own daemon a user unit, and the bridge's error names it."""

import os
import subprocess

import pytest

from paddock_agent import runtime
from tests.support.daemon import BIN


@pytest.fixture
def env(tmp_path, monkeypatch):
    """The variables of an ordinary user, with no way to the systemd of whoever runs the tests."""
    for name in "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "PATH": "/usr/bin:/100% a"}


def test_systemd_accepts_the_unit_and_finds_it_enabled(paddock, tmp_path, env):
    unit = tmp_path / ".config/systemd/user/paddock.service"
    link = unit.parent / "default.target.wants/paddock.service"
    for _ in range(2):
        assert "no systemd" in paddock("autostart", env=env).stderr
    verify = ["systemd-analyze", "--user", "--man=no", "verify", unit]
    done = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "paddock.service" not in done.stderr, done.stderr
    assert '"PATH=/usr/bin:/100%% a"' in link.read_text()

    paddock("autostart", "--off", env=env)
    assert not (unit.exists() or link.is_symlink())


def test_the_unit_has_the_shells_settings_and_none_of_its_credentials(paddock, tmp_path, env):
    kept = {"SSL_CERT_FILE": "/etc/corp.pem", "PADDOCK_SECRETS_DIR": "/mnt/keys"}
    logins = {"UV_INDEX_URL": "https://ada:hunter2@corp.test/", "npm_config__auth": "hunter2"}
    logins["https_proxy"] = "ada:hunter2@proxy.test:3128"
    logins["PIP_INDEX_URL"] = "https://corp.test/hunter2aB3dE9fGh1Jk7LmN0pQr5/simple"
    keys = {"API_KEY": "hunter2", "PADDOCK_TOKEN": "hunter2"}
    warnings = paddock("autostart", env=env | kept | logins | keys).stderr
    unit = (tmp_path / ".config/systemd/user/paddock.service").read_text()
    for name, value in (kept | {"UV_INDEX_URL": "https://corp.test/"}).items():
        assert f'"{name}={value}"' in unit
    assert "hunter2" not in unit + warnings
    assert all(name in warnings for name in logins)


def test_with_no_daemon_the_error_names_the_place_of_the_users_own(tmp_path, monkeypatch):
    own, system, given = (str(tmp_path / name) for name in ("own", "system", "given"))
    monkeypatch.delenv(runtime.RUNTIME_DIR_VARIABLE, raising=False)
    monkeypatch.setattr(runtime, "SYSTEM_DIR", system)
    monkeypatch.setattr(runtime, "own_dir", lambda: own)
    for asked, named in (None, [own, system]), (given, [given]):
        with pytest.raises(runtime.DaemonUnreachable) as raised:
            runtime.connect(runtime.find_dir(asked), runtime.MCP_SOCKET)
        assert [each for each in (own, system, given) if each in raised.value.cause] == named
        assert raised.value.action == "start_daemon"


def test_the_bridge_names_it_when_no_daemon_runs(tmp_path):
    bridge = [BIN / "paddock-connect", "time", "--runtime-dir", tmp_path]
    done = subprocess.run(bridge, input="", capture_output=True, text=True)
    assert "`paddock autostart`" in done.stderr
