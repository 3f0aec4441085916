"""Every type of event. OpenAPI names these, and the tests fail on an event of any other type."""

from typing import Final

_OUTCOMES: Final = {
    "approval": "requested allowed denied expired withdrawn",
    "audit": "failed damaged recovered",
    "authorization": "completed",
    "call": "running cancelled",
    "confinement": "updated",
    "credentials": "rotated removed dropped refused",
    "daemon": "started stopped",
    "egress": "denied",
    "lease": "acquired released expired",
    "mark": "set",
    "marks": "cleared",
    "message": "refused",
    "method": "called denied",
    "oauth": "registered refreshed revoked iss_unchecked",
    "package": "installed upgraded failed",
    "pins": "changed approved",
    "process": "started exited limited",
    "rules": "updated",
    "secret": "masked",
    "server": "created updated deleted moved fenced checked failed restarted suspended resumed",
    "settings": "updated",
    "storage": "failed recovered",
    "token": "created deleted",
    "tool": "called denied unsent",
}

EVENT_TYPES: Final = (
    *(f"{subject}.{each}" for subject, listed in _OUTCOMES.items() for each in listed.split()),
    "missed",
)
