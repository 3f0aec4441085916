"""What the doctor reports."""

from paddock_protocol.shapes import Shape


class Finding(Shape, frozen=True):
    """`mend` is a command, or as near to one as the finding allows."""

    code: str
    problem: str
    mend: str
    server: str | None = None
