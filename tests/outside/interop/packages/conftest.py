from tests.daemon.packages.conftest import daemon, launcher, registry

__all__ = ["daemon", "launcher", "registry"]
