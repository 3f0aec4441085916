from hypothesis import given
from hypothesis import strategies as st

from paddock_supervisor.base.redaction import RedactedStream, Redactor
from tests.support.properties import in_pieces, seeded


@seeded
@given(
    st.lists(st.text("ab\né", min_size=8, max_size=12), min_size=1, max_size=3),
    st.lists(st.text("ab\né ", max_size=9), max_size=5),
    st.lists(st.integers(0, 1000)),
)
def test_a_stream_is_redacted_as_the_whole_would_be(secrets, fillers, cuts):
    redactor = Redactor()
    redactor.remember("owner", secrets)
    text = "".join(filler + secrets[n % len(secrets)] for n, filler in enumerate(fillers)) + "."
    stream = RedactedStream(redactor)
    streamed = "".join(map(stream.feed, in_pieces(text, cuts))) + stream.finish()
    assert streamed == redactor.text(text)
    assert not any(secret in streamed for secret in secrets)
