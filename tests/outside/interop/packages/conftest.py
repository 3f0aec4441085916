from tests.daemon.packages.conftest import (
    daemon,
    installing_daemon,
    lasting_registry,
    launcher,
    registry,
)

__all__ = ["daemon", "installing_daemon", "lasting_registry", "launcher", "registry"]
