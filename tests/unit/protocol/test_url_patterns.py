from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_protocol.url_patterns import UrlPattern


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("https://a.test/mcp", "https://A.test.:443/mcp#x", "https://a.test/mcp?to=b"),
        ("https://a.test", "https://a.test/", "https://a.test/mcp"),
        ("https://a.test*", "https://a.test:8443/mcp", "https://a.test.b.test/"),
        ("https://*.a.test/*", "https://x.y.a.test/mcp", "https://b.test/x.a.test/mcp"),
        ("https://*", "https://b.test:8443/mcp", "http://b.test/mcp"),
        ("http://127.0.0.1:*", "http://127.0.0.1:81/mcp", "http://127.0.0.10:81/mcp"),
        ("http://[::1]:8*/*", "http://[0::1]:81/mcp", "http://[::2]:81/mcp"),
        ("https://a.test/mcp/*", "https://a.test/mcp/a..b", "https://a.test/mcp/..%2Fadmin"),
        ("https://a.test/*/mcp", "https://a.test/team/mcp", "https://a.test/admin?/mcp"),
        ("https://a.test/mcp?team=*", "https://a.test/mcp?team=a", "https://a.test/mcp"),
        ("*", "http://b.test:81/mcp", "ftp://b.test/"),
    ],
)
def test_a_pattern(pattern, allowed, refused):
    assert list(map(UrlPattern.parse(pattern).matches, (allowed, refused))) == [True, False]


@pytest.mark.parametrize("pattern", ["a.test", "https://a.*", "https://me@a.test/", "https://[x]/"])
def test_a_pattern_that_means_something_else_than_it_seems_is_refused(pattern):
    with pytest.raises(ValueError, match="must"):
        UrlPattern.parse(pattern)


@settings(derandomize=True, max_examples=500)
@given(
    st.lists(st.sampled_from([*"/@:?#.\\ ", "%2f", "443", "x.good.test", "evil.test"]), max_size=6)
)
def test_whatever_matches_leads_to_the_host_that_the_pattern_names(pieces):
    url = "https://" + "".join(pieces)
    for pattern in "https://*.good.test/*", "https://*.good.test*", "https://x.good.test*":
        if UrlPattern.parse(pattern).matches(url):
            assert urlsplit(url).hostname.rstrip(".").endswith(".good.test")
