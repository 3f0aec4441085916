"""The daemon notices a replaced path even in a folder that its own user may not enter."""

import math
import os
import time

import pytest

from paddock_supervisor.process.file_limits import BoundPaths
from paddock_supervisor.process.keeper import encode_inodes, take_inodes
from tests.support.users import AGENT, DAEMON, needs_root, open_sandbox


@needs_root
def test_it_looks_into_the_agents_home_as_the_agent():
    with open_sandbox() as sandbox:
        path = f"{sandbox.agent_home}/.env"
        # The real uid stays root's, so the test can return to it.
        os.setresuid(0, DAEMON.uid, AGENT.uid)
        try:
            bound = BoundPaths({path: None}, [AGENT.uid])
            assert bound.find_replaced(math.inf) is None
            os.seteuid(AGENT.uid)
            os.mkdir(path)
            os.seteuid(0)
            os.setresuid(0, DAEMON.uid, AGENT.uid)
            assert bound.find_replaced(math.inf) == path
            with pytest.raises(PermissionError):
                os.stat(path)
        finally:
            os.setresuid(0, 0, 0)


def test_one_look_serves_only_the_calls_that_were_sent_before_it(tmp_path):
    bound = BoundPaths({str(path := tmp_path / ".env"): None}, [])
    sent_before = time.perf_counter()
    assert bound.find_replaced(sent_before) is None
    path.touch()
    assert bound.find_replaced(sent_before) is None
    assert bound.find_replaced(time.perf_counter()) == str(path)


@pytest.mark.parametrize("inodes", [{}, {"/a b:c\n\udcff": (1, 2), "/missing": None}])
def test_the_keepers_report_is_told_from_an_error_that_follows_it(inodes):
    assert take_inodes(encode_inodes(inodes) + b"code\0cause") == (inodes, b"code\0cause")
    assert take_inodes(b"code\0cause") == ({}, b"code\0cause")
