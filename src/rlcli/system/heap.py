"""Give the host's freed memory back to the operating system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps freed tensors of under 32 MB in its heap, where they count as resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
