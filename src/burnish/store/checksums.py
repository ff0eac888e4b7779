"""Checksums of files and of a model's weights. They catch accidents, not forgeries."""

import hashlib
import zlib
from pathlib import Path

_WEIGHTS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "*.safetensors", "*.pdparams")
_LARGE = 2**26
_known: dict[tuple[int, ...], str] = {}  # of large files, which one command may ask about several times


def checksum(path: Path) -> str:
    status, value = path.stat(), 0
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if identity in _known:
        return _known[identity]
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    result = f"{status.st_size}:{value:08x}"
    if status.st_size >= _LARGE:
        _known[identity] = result
    return result


def has_checksum(path: Path, expected: str | None) -> bool:
    """None stands for any content."""
    return path.is_file() and (expected is None or checksum(path) == expected)


def checksums(folder: Path) -> dict[str, str | None]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def weights_checksum(folder: Path) -> str:
    return hashlib.sha256(" ".join(map(checksum, weight_files(folder))).encode()).hexdigest()[:16]
