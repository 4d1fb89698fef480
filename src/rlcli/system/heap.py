"""Decide when the host's freed memory goes back to the operating system. Without glibc, this does nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The options of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER = -1
LARGEST_IN_HEAP = 32 * 2**20  # Bytes. glibc allows no more.
USUAL_TRIM_THRESHOLD = 2 * LARGEST_IN_HEAP  # What glibc settles on by itself in a program with large tensors.


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Let new tensors reuse freed memory, in the whole process. Each fresh page would cost a page fault."""
    _set_option(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)
    _set_option(M_TRIM_THRESHOLD, NEVER)
    try:
        yield
    finally:
        _set_option(M_TRIM_THRESHOLD, USUAL_TRIM_THRESHOLD)
        release_freed_memory()


def release_freed_memory() -> None:
    """Freed tensors that stay in the heap count as resident."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _set_option(option: int, value: int) -> None:
    if libc := _glibc():
        libc.mallopt(option, value)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
