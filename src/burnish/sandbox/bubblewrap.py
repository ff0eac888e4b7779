"""What a program sees of the machine: Python and the system's libraries, read-only, and an empty /tmp."""

import errno
import os
import platform
import shutil
import struct
import sys
from pathlib import Path

from burnish.config.sandbox import Sandbox
from burnish.sandbox.base import SandboxError

PYTHON = os.path.realpath(sys.executable)
# Not all of /usr or of Python's prefix: containers keep the user's own files there too.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_SHARED_MEMORY_BYTES = 2**20  # enough for multiprocessing's semaphores

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_*, in the order of the numbers below
_CLONE, _CLONE3, _CLONE_NEWUSER = (56, 220), 435, 0x10000000
_X32_CALLS = 0x40000000
_DENIED_CALLS = {
    # These reach what no namespace hides: a virtual machine's host, the user's keyring, the tests' process.
    **{"socket": (41, 198), "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219)},
    "ptrace": (101, 117),
    # These hold memory that no limit counts.
    **{"memfd_create": (319, 279), "memfd_secret": (447, 447)},
    **{"shmget": (29, 194), "msgget": (68, 186), "semget": (64, 190)},
    # These open large parts of the kernel.
    **{"unshare": (272, 97), "bpf": (321, 280), "io_uring_setup": (425, 425)},
    **{"perf_event_open": (298, 241), "userfaultfd": (323, 282)},
}


def is_system_root() -> bool:
    """Linux exempts root from the limit on processes, in any namespace. A rootless container's root is not it."""
    user_map = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and (not user_map.exists() or user_map.read_text().split()[:2] == ["0", "0"])


def command(settings: Sandbox, packages: list[str], filter_fd: int) -> list[str]:
    """Up to the program that bubblewrap starts, which is the first process of its namespace."""
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError("bwrap is not installed" if sys.platform == "linux" else "it needs Linux")
    words = [bwrap, "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    words += ["--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox", "--seccomp", str(filter_fd)]
    words += ["--cap-drop", "ALL"]
    # Under root, the supervisor turns the program into a user who owns nothing.
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if is_system_root() else ["--unshare-user"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for folder, size in (("/tmp", settings.disk_mb * 2**20), ("/dev/shm", _SHARED_MEMORY_BYTES)):
        words += ["--perms", "1777", "--size", str(size), "--tmpfs", folder]
    prefixes = sys.base_prefix, str(Path(PYTHON).parents[1])
    libraries = [f"{prefix}/{name}" for prefix in prefixes for name in ("lib", "lib64")]
    shown: list[Path] = []
    for path in filter(Path.exists, map(Path, [*_SYSTEM, *libraries, PYTHON, *packages])):
        if not any(map(path.is_relative_to, shown)):
            shown.append(path)
            words += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


def system_call_filter() -> bytes:
    """A seccomp program in classic BPF. A jump gives how many instructions to skip if true, and if false."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise SandboxError(f"it needs Linux on {' or '.join(_ARCHITECTURES)}")
    column = list(_ARCHITECTURES).index(machine)
    load, if_equal, if_at_least, if_any_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    number, architecture, first_argument = 0, 4, 16  # offsets in seccomp_data
    allow, fail_with = 0x7FFF0000, 0x00050000
    deny = (answer, 0, 0, fail_with | errno.EPERM)
    program = [(load, 0, 0, architecture), (if_equal, 1, 0, _ARCHITECTURES[machine]), deny]
    program += [(load, 0, 0, number), (if_at_least, 0, 1, _X32_CALLS), deny]
    for numbers in _DENIED_CALLS.values():
        program += [(if_equal, 0, 1, numbers[column]), deny]
    # A filter cannot read the flags of clone3. Told that there is none, the C library calls clone.
    program += [(if_equal, 0, 1, _CLONE3), (answer, 0, 0, fail_with | errno.ENOSYS)]
    program += [(if_equal, 0, 3, _CLONE[column]), (load, 0, 0, first_argument), (if_any_bit, 0, 1, _CLONE_NEWUSER)]
    program += [deny, (answer, 0, 0, allow)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
