"""A file is replaced whole, or not at all."""

import os

import pytest

from paddock_agent.harnesses.formats import files


def test_a_replaced_file_keeps_its_link_mode_and_owner(tmp_path):
    real, link = tmp_path / "dotfiles/real", tmp_path / "link"
    real.parent.mkdir()
    real.write_text("old")
    real.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(real, 12345, 12345)
    link.symlink_to("dotfiles/real")
    before = real.stat()
    with open(real) as reader:
        files.replace_texts({link: "new\r\n"})
        assert reader.read() == "old"
    after = real.stat()
    assert link.is_symlink()
    assert real.read_bytes() == b"new\r\n"
    assert (after.st_mode, after.st_uid) == (before.st_mode, before.st_uid)
    assert list(real.parent.iterdir()) == [real]


def test_a_failed_write_leaves_the_file_and_no_draft(home, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path = home / "file"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(files.ConfigError, match="No space left on device; nothing is changed"):
        files.replace_texts({path: "new"})
    assert path.read_text() == "old"
    assert list(home.iterdir()) == [path]


def test_no_file_is_replaced_if_another_cannot_be_written(home):
    first = home / "first"
    first.write_text("old")
    with pytest.raises(files.ConfigError, match="nothing is changed"):
        files.replace_texts({first: "new", first / "under-a-file": "new"})
    assert (list(home.iterdir()), first.read_text()) == ([first], "old")
