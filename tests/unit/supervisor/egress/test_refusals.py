"""What a failure is told of the proxy."""

import time

from paddock_protocol.errors import Unavailable
from paddock_protocol.remedies import Remedy
from paddock_supervisor.observe.denials import Denials


def test_a_failure_hears_once_of_what_was_refused_since_it_began():
    record = Denials(lambda: "demo", lambda *_, **__: None, lambda _: None)
    record.deny("too early", "early.test")
    began = time.perf_counter()
    failure = Unavailable("failed")
    assert record.explain(failure, began) is failure
    record.deny("[::1]:81 is not among its hosts", "[::1]:81")
    explained = record.explain(failure, began)
    assert explained.remedy == Remedy("allow_hosts", "demo", ("[::1]:81",))
    assert "early" not in explained.cause
    assert record.explain(explained, began) is explained
