import os

import pytest

from paddock_supervisor.process.keeper.worktrees import git_folders_of, in_main_checkout
from tests.support.checkouts import git, new_checkout, new_worktree


@pytest.fixture
def app(tmp_path):
    return new_checkout(tmp_path / "app")


def test_a_worktree_leads_to_its_main_checkout(app, tmp_path):
    feature = new_worktree(app, tmp_path / "feature")
    assert git_folders_of(str(feature)) == (f"{app}/.git/worktrees/feature", f"{app}/.git")
    assert git_folders_of(str(app)) is None
    assert in_main_checkout(f"{feature}/src/deep") == f"{app}/src/deep"
    assert in_main_checkout(str(feature)) == in_main_checkout(str(app)) == str(app)


def test_a_submodule_has_a_git_folder_and_is_its_own_main_checkout(app, tmp_path):
    git(app, "submodule", "add", new_checkout(tmp_path / "library"), "library")
    assert git_folders_of(f"{app}/library") == (f"{app}/.git/modules/library",) * 2
    assert in_main_checkout(f"{app}/library") == f"{app}/library"


@pytest.mark.parametrize("target", ["app/.git", "app/.git/worktrees/feature", "app", "none", "\0"])
def test_a_git_file_is_not_believed_unless_the_repository_names_it(app, tmp_path, target):
    new_worktree(app, tmp_path / "feature")
    (forged := tmp_path / "forged").mkdir()
    (forged / ".git").write_text(f"gitdir: {tmp_path}/{target}\n")
    assert git_folders_of(str(forged)) is None
    assert in_main_checkout(str(forged)) == str(forged)


def test_an_ordinary_folder_cannot_be_made_to_pass_for_a_repository(tmp_path):
    for name in ("keys/objects", "keys/refs", "keys/worktrees/w", "forged"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "keys/HEAD").write_text("ref: refs/heads/main\n")
    (tmp_path / "keys/worktrees/w/gitdir").write_text(f"{tmp_path}/forged/.git\n")
    (tmp_path / "forged/.git").write_text(f"gitdir: {tmp_path}/keys/worktrees/w\n")
    assert git_folders_of(f"{tmp_path}/forged") is None


def test_a_pipe_in_place_of_the_git_file_does_not_block(tmp_path):
    os.mkfifo(tmp_path / ".git")
    assert git_folders_of(str(tmp_path)) is None
