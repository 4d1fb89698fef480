"""Decide when the host's freed memory goes back to the operating system. Without glibc, this does nothing."""

import ctypes
import platform

# The options of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER = -1
LARGEST_IN_HEAP = 32 * 2**20  # Bytes. glibc allows no more.


def keep_freed_memory() -> None:
    """Let new tensors reuse freed memory, in the whole process. Each fresh page would cost a page fault."""
    if libc := _glibc():
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)


def release_freed_memory() -> None:
    """Freed tensors that stay in the heap count as resident."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
