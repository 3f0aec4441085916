from tests.daemon.cli.conftest import daemon, lasting_daemon, offer

__all__ = ["daemon", "lasting_daemon", "offer"]
