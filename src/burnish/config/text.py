"""Opening text files as people save them."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> Iterator[str]:
    """Lines ending in \\n, whatever the file's line ends, byte-order mark or gzip compression."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8-sig")
            # Undecodable bytes become lone surrogates, so that the error can name their line.
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors="surrogateescape"), 1):
                if "\0" in line or not is_unicode(line):
                    raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "burnish"
