from hypothesis import given
from hypothesis import strategies as st

from paddock_supervisor.base.feed import Feed
from tests.support.properties import seeded


@seeded
@given(st.integers(0, 30), st.integers(0, 30))
def test_a_feed_accounts_for_every_entry(count, after):
    feed = Feed(5, lambda seq, missed: range(seq - missed + 1, seq + 1))
    for seq in range(1, count + 1):
        feed.add([seq])
    assert [seq for entry in feed.read(after) for seq in entry] == list(range(after + 1, count + 1))
