"""The options of `paddock serve`, with their defaults filled in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Options:
    """None means that a feature is off, or that the daemon's own user or group is used.

    `is_personal` marks a person's own daemon, whose state is beside its mirror. With
    `takes_any_port`, it starts even if another person's daemon has the port of `mcp_listen`.
    """

    environment: str
    runtime_dir: Path
    state_dir: Path
    mirror: Path | None
    control_listen: Address | None
    mcp_listen: Address | None
    control_token_file: Path | None
    baseline: Path | None
    secrets_dir: Path | None
    mcp_auth: str
    server_user: str | None
    agent_user: str | None
    server_uids: range
    server_homes: Path
    server_packages: Path
    min_release_age: float
    home_template: Path | None
    pass_env: tuple[str, ...]
    harness_group: int | None
    operator_group: int | None
    workdir: str
    connect_timeout: float
    audit_size: int
    audit_log: Path | None
    oauth_redirect_uri: str
    oauth_client_metadata_url: str | None
    is_personal: bool = False
    takes_any_port: bool = False


def is_in_root_filesystem(path: Path) -> bool:
    """Whether a snapshot of the sandbox would include the path, which need not exist yet."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    return nearest.stat().st_dev == os.stat("/").st_dev


def outlasts_reboot(directory: Path) -> bool:
    """Whether an existing directory is on a disk, and not in memory."""
    device = directory.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    kinds = {fields[fields.index(b"-") + 1] for fields in mounts if fields[2] == number}
    return kinds.isdisjoint({b"tmpfs", b"ramfs", b"devtmpfs"})
