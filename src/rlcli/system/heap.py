"""Decide when the host's freed memory goes back to the operating system. Only glibc takes such orders."""

import ctypes
import platform

# The options of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER, LARGEST_IN_HEAP = -1, 32 * 2**20


def keep_freed_memory() -> None:
    """Until it is released. Otherwise most new tensors get fresh pages, whose faults cost more than the arithmetic."""
    if libc := _glibc():
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)


def release_freed_memory() -> None:
    """Freed tensors that stay in the heap count as resident."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
