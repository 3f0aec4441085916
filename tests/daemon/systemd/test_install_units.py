"""The part of `make install` that needs no network. tests/outside/interop has the rest."""

import re
import subprocess

from tests.support.daemon import BIN
from tests.support.paths import CHECKOUT


def install_units(destination, *variables):
    make = ["make", "-sC", CHECKOUT, "install-units", f"DESTDIR={destination}", *variables]
    subprocess.run(make, check=True, umask=0o077)


def test_destdir_and_prefix_are_honoured(scratch):
    root = scratch / "an image"
    install_units(root, "PREFIX=/opt/paddock", "SYSTEMD_LIBDIR=/usr/lib")
    files = {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}
    assert files.keys() == {
        "etc/paddock/paddock.env",
        "usr/lib/systemd/system/paddock.service",
        "usr/lib/systemd/system/paddock-control.socket",
        "usr/lib/systemd/system/paddock-mcp.socket",
        "usr/lib/sysusers.d/paddock.conf",
        "usr/lib/tmpfiles.d/paddock.conf",
    }
    assert {path.stat().st_mode & 0o777 for path in files.values()} == {0o644}
    service = files["usr/lib/systemd/system/paddock.service"].read_text()
    assert "\nExecStart=/opt/paddock/bin/paddock serve\n" in service


def test_a_second_install_keeps_the_settings(scratch):
    install_units(scratch)
    settings = scratch / "etc/paddock/paddock.env"
    settings.write_text("PADDOCK_WORKDIR=/workspace\n")
    install_units(scratch)
    assert settings.read_text() == "PADDOCK_WORKDIR=/workspace\n"


def test_every_variable_in_the_units_is_a_flag_of_serve():
    usage = subprocess.check_output([BIN / "paddock", "serve", "--help"], text=True)
    for name in "paddock.service.in", "paddock.env":
        text = (CHECKOUT / "systemd" / name).read_text()
        variables = re.findall(r"PADDOCK_(\w+)=", text)
        flags = {"--" + variable.lower().replace("_", "-") for variable in variables}
        assert flags
        assert flags <= set(re.findall(r"--[\w-]+", usage))
