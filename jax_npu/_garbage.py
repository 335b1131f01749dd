"""Keeps Python's cycle collector from taking much of a compilation's time.

Every pass makes a new graph of many small objects. At its usual pace, the collector keeps
examining them, and all of JAX's objects with them. Stopping it would keep every graph in memory.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

# Most compilations make fewer objects than this, and are then examined only once, at their end.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_COLLECTIONS_BETWEEN_DEEPER_ONES = 2  # A graph that outlived one must not pile up for long.

# The pace belongs to the whole process, so only one of the threads that compile sets it.
_is_slowed = threading.Lock()


@contextlib.contextmanager
def collected_seldom() -> Iterator[None]:
    if not _is_slowed.acquire(blocking=False):
        yield
        return
    usual, *older = gc.get_threshold()
    try:
        if 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:  # 0 means that the user has stopped it.
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _COLLECTIONS_BETWEEN_DEEPER_ONES)
        yield
    finally:
        gc.set_threshold(usual, *older)
        _is_slowed.release()
