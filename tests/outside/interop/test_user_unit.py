"""The unit of `paddock autostart`, under a real `systemd --user` that the test starts.

The manager has a cgroup and namespaces of its own, so it sees nothing of the machine's systemd.
"""

import os
import subprocess

from tests.support.daemon import BIN
from tests.support.users import needs_root

pytestmark = needs_root

IN_A_CGROUP = """
group=$(findmnt --first-only -n -t cgroup2 -o TARGET)/paddock-test-$$
mkdir "$group"
trap 'find "$group" -depth -type d -delete' EXIT
(
    echo 0 > "$group/cgroup.procs"
    exec timeout -s KILL 120 unshare --cgroup --net --pid --mount-proc --kill-child \
        bash -ec "$0" "$1"
)
"""
AS_A_USER = """
ip link set lo up
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR"
unshare --user --map-user=1000 --map-group=1000 bash -exc "$0"
"""
SESSIONS = """
log_in() {
    env -i HOME="$HOME" XDG_RUNTIME_DIR="$XDG_RUNTIME_DIR" /lib/systemd/systemd --user &
    until systemctl --user is-active --quiet default.target; do sleep 0.1; done
}
log_out() { kill $!; wait; }
daemon_pid() { systemctl --user show --property MainPID --value paddock; }

log_in
paddock autostart
paddock add time -- mcp-server-time

first=$(daemon_pid)
TZ=Asia/Tokyo paddock autostart
test "$(daemon_pid)" = "$first"
kill -KILL "$first"
until test "$(daemon_pid)" != "$first" && paddock list; do sleep 0.1; done
paddock tools time get_current_time | grep Asia/Tokyo
log_out

log_in
paddock call time get_current_time timezone=UTC
paddock autostart --off
log_out

log_in
test "$(daemon_pid)" = 0
log_out
"""


def test_it_runs_at_once_after_a_crash_and_at_each_login_until_it_is_turned_off(scratch):
    path = f"{BIN}:{os.defpath}:/usr/sbin"
    ran = subprocess.run(
        ["bash", "-ec", IN_A_CGROUP, AS_A_USER, SESSIONS],
        env={"HOME": str(scratch), "PATH": path, "XDG_RUNTIME_DIR": "/run/user/1000"},
        cwd=scratch,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
