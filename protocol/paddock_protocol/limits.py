"""The published limits. A request that exceeds one is refused, and no other is affected."""

from __future__ import annotations

# The bridge imports this, and `typing` would be an eighth of its memory.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

MIB: Final = 1024 * 1024

SERVERS: Final = 256
SESSIONS: Final = 1024
PROJECTS: Final = 64
LEASES: Final = 1024
TOKENS: Final = 256
KEPT_REPLY_BYTES: Final = 16 * MIB
CALLS_IN_FLIGHT: Final = 4096
BATCH_MESSAGES: Final = 1024
BATCH_VALUES: Final = 65_536
SUBSCRIPTIONS_PER_CONNECTION: Final = 1024
SUBSCRIBED_URI_LENGTH: Final = 8192
INTRODUCTION_BYTES: Final = 256 * 1024
CONTROL_BODY_BYTES: Final = 4 * MIB
CONFIGURATION_BYTES: Final = 256 * MIB
MESSAGE_BYTES: Final = 64 * MIB
# These bound the JSON that the daemon parses. Payloads that it only passes on have no such bounds.
OBJECT_MEMBERS: Final = 16_384
META_VALUES: Final = 2 * OBJECT_MEMBERS
NAME_BYTES: Final = 4 * MIB
ARRAY_ITEMS: Final = 65_536
VALUES_READ: Final = 500_000
BUFFERED_BYTES: Final = 256 * MIB
IDLE_SESSION_SECONDS: Final = 3600
IDLE_PROJECT_SECONDS: Final = 600
INPUT_SECONDS: Final = 600
