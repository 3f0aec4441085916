"""Globs of URLs. Each part of a URL is matched by itself, so no `*` reaches past the host's end."""

import re
from fnmatch import fnmatchcase
from typing import Final, NamedTuple, Self
from urllib.parse import unquote, urlsplit

from paddock_protocol.confinement import canonical_host
from paddock_protocol.validation import origin

_PATTERN: Final = re.compile(
    r"(https?|http\*|\*)://(\[[0-9a-f:.]+\]|[a-z0-9_.*?-]+)(?::([0-9*?]+))?(/.*)?", re.IGNORECASE
)


class UrlPattern(NamedTuple):
    """`port` is None for the scheme's default. `path` includes the query."""

    scheme: str
    host: str
    port: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, whose message says what is wrong with the pattern."""
        parts = _PATTERN.fullmatch("*://*" if text == "*" else text)
        if not parts:
            raise ValueError("must be like https://HOST[:PORT]/PATH, with * and ? as wildcards")
        scheme, host, port, path = parts.groups()
        host = canonical_host(host) if host[0] == "[" else host.lower()
        # `https://good.example*` must not match good.example.evil.example. So that star stands for
        # what may follow the host, which is any port and any path.
        if host.endswith("*"):
            host, port = host.rstrip("*") or "*", port or "*"
        if host.endswith("."):
            raise ValueError("the host must end in a name, since anyone can own a longer one")
        return cls(scheme.lower(), host, port, path or ("*" if text.endswith("*") else "/"))

    def matches(self, url: str) -> bool:
        try:
            scheme, host, port = origin(url)
            host, parts = canonical_host(host), urlsplit(url)
        except ValueError:
            return False
        path = parts.path or "/"
        return (
            fnmatchcase(scheme, self.scheme)
            and fnmatchcase(host, self.host)
            and fnmatchcase(str(port), self.port or ("443" if scheme == "https" else "80"))
            and fnmatchcase(path + (parts.query and f"?{parts.query}"), self.path)
            # Otherwise `/*/mcp` would match `/admin?/mcp`.
            and ("?" in self.path or fnmatchcase(path, self.path))
            and not climbs(url)
        )


def climbs(url: str) -> bool:
    """Whether some client or server could take a segment of the URL's path for `..`."""
    return bool(re.search(r"[/\\]\.\.($|[/\\;])", unquote(urlsplit(url).path)))
