"""The watch for `commondir`, where the machine or another server gets in its way."""

from unittest.mock import Mock

import trio

from paddock_supervisor.process.git_redirects import GitRedirects
from paddock_supervisor.process.keeper import kernel


def watching(nursery, folder, server):
    inodes = {f"{folder}/commondir": None, f"{folder}/config": (1, 1)}
    return GitRedirects(nursery).watching(server, inodes, [], Mock())


async def test_it_is_noticed_when_the_user_has_no_watches_left(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel.libc, "inotify_add_watch", lambda *arguments: -1)
    killed = trio.Event()
    with watching(nursery, tmp_path, Mock(kill=killed.set)), trio.fail_after(30):
        (tmp_path / "commondir").touch()
        await killed.wait()
        assert not (tmp_path / "commondir").exists()


async def test_nothing_is_moved_through_a_link(nursery, tmp_path):
    (tmp_path / "other/git").mkdir(parents=True)
    (tmp_path / "other/git/commondir").touch()
    (tmp_path / "link").symlink_to("other")
    with watching(nursery, tmp_path / "link/git", Mock()):
        assert (tmp_path / "other/git/commondir").exists()
