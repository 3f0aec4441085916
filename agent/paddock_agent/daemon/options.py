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
    """None means that a feature is off, or that the daemon's own user or group is used."""

    environment: str
    runtime_dir: Path
    state_dir: Path
    mirror: Path | None
    control_listen: Address | None
    mcp_listen: Address | None
    control_token_file: Path | None
    baseline: Path | None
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


def is_in_root_filesystem(path: Path) -> bool:
    """Whether a snapshot of the sandbox would include the path, which need not exist yet."""
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    return nearest.stat().st_dev == os.stat("/").st_dev
