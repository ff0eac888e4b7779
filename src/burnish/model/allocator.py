"""glibc's allocator, tuned for training on a CPU. Other C libraries are left as they are."""

import ctypes
import platform

from burnish.model.hardware import Hardware

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def settle_heap(hardware: Hardware) -> None:
    """Returns what loading left free, then keeps later frees for reuse: faulting pages in again costs 5% of a step."""
    if hardware.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
