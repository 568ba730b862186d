"""Handing freed memory back to the system."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def release_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread's next use, which adds up over many."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Many small objects set off Python's full collections, each of which visits all of torch."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and 100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
