import pytest

from tests.support.checkouts import new_checkout, new_worktree


@pytest.fixture
def app(scratch):
    return new_checkout(scratch / "app")


@pytest.fixture
def feature(app, scratch):
    return new_worktree(app, scratch / "app feature")


@pytest.fixture
def other(scratch):
    return new_checkout(scratch / "app-other")


@pytest.fixture
def diary(scratch):
    """The folders in which the server has started, a line for each start."""
    (path := scratch / "diary").touch()
    return path
