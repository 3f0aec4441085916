"""Two daemons that share a store are two `PackageStore`s on one folder."""

import os

import pytest

from paddock_supervisor.packages.store import Installed, PackageStore


def install(store, source):
    store.add("entry", source, os.getuid(), lambda draft, final: Installed("bin", None))
    with store.using("entry"):
        store.keep_only(["entry"])


@pytest.fixture
def rebuilt(scratch):
    """A store whose entry was installed a second time, as it is when Node has changed."""
    (source := scratch / "source").mkdir()
    store = PackageStore(scratch / "store")
    store.open()
    install(store, source)
    install(store, source)
    yield store
    store.keep_only([])
    store.set_aside_released()


def test_another_daemon_leaves_an_entry_that_was_installed_again(rebuilt):
    other = PackageStore(rebuilt.root)
    other.keep_only(["entry"])
    other.keep_only([])
    other.set_aside_released()
    assert rebuilt.find("entry")


def test_the_copy_that_an_install_replaced_is_deleted(rebuilt):
    rebuilt.collect()
    assert os.listdir(rebuilt.root) == ["entry"]
