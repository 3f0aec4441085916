"""Options that several commands share."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(options: Sequence[Decorator]) -> Decorator:
    """One decorator for all, which the help lists in this order."""
    return lambda function: reduce(lambda inner, option: option(inner), reversed(options), function)
