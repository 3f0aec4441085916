"""What a failure is told of the proxy."""

import time

import pytest

from paddock_supervisor.observe.denials import Denials


def denials(*, is_limited):
    return Denials(lambda: "demo", lambda *_: None, lambda _: None, lambda: is_limited)


def test_a_failure_hears_once_of_what_was_refused_since_it_began():
    record = denials(is_limited=True)
    record.deny("too early", "early.test")
    began = time.perf_counter()
    assert record.explained("failed", began) == "failed"
    record.deny("[::1]:81 is not among its hosts", "[::1]:81")
    explained = record.explained("failed", began)
    assert explained.endswith("run `paddock confine demo --host '[::1]:81'`")
    assert "early" not in explained
    assert record.explained(explained, began) == explained


@pytest.mark.parametrize("is_limited", [True, False])
def test_a_server_that_passes_its_proxy_by_is_told_so(is_limited):
    explained = denials(is_limited=is_limited).explained("getaddrinfo EAI_AGAIN api.test", 0)
    assert ("seems not to use that" in explained) is is_limited
