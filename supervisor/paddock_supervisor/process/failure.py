"""How a start is refused."""


class CannotStart(Exception):
    """A command was not started. The message names the cause."""
