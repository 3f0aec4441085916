"""Returns freed memory to the system, which glibc does by itself only at the top of its heap."""

import ctypes
import gc
from typing import Final

import trio

from paddock_supervisor.base.budget import Budget

_CALM_SECONDS: Final = 1.0

# musl has no such function, and needs none.
_trim: Final = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)


async def give_back(budget: Budget) -> None:
    """After the start, and a moment after each time that much was in use."""
    while True:
        await trio.sleep(_CALM_SECONDS)
        if budget.strain.is_set():
            budget.strain = trio.Event()
            continue
        gc.collect()
        _trim(0)
        await budget.strain.wait()
