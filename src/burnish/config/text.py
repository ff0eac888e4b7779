"""Opening text files as people save them. No function here holds more text than its limit."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from burnish.errors import InputError

MOST_ROW_CHARACTERS = 16_000_000
MOST_NESTING = 100
PIECE_CHARACTERS = 2**16

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _open_with_arrow(compression: str, path: Path) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression=compression))


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # its file stays open until the member is closed
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files, not one. Unpack it, and name the folder.")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise InputError(f"Cannot read {path}: {error}. Unpack it.") from error


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".zstd": partial(_open_with_arrow, "zstd"),
    ".lz4": partial(_open_with_arrow, "lz4"),
    ".zip": _open_zip,
}


def read_pieces(path: Path, encoding: str | None = None, *, by_line: bool = True) -> Iterator[str]:
    """Lines ending in \\n, whatever the file's line ends or compression. A long line comes in several pieces.

    `encoding` is `data.encoding`, for a file that has that key. A byte-order mark wins over it.
    Without `by_line`, a piece may hold many lines.
    """
    unpack = COMPRESSIONS.get(path.suffix.lower())
    try:
        with unpack(path) if unpack else path.open("rb") as raw:
            start = raw.peek(4)
            codec = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), encoding or "utf-8")
            # Undecodable bytes become lone surrogates, so that the error can name their line.
            text, line = io.TextIOWrapper(raw, codec, errors="surrogateescape"), 1
            read = text.readline if by_line else text.read
            while piece := read(PIECE_CHARACTERS):
                if "\0" in piece or not is_unicode(piece):
                    before, found, _ = re.split("([\0\ud800-\udfff])", piece, maxsplit=1)
                    line += before.count("\n")
                    raise InputError(f"{path}, line {line}: {_not_text(found, codec, has_key=bool(encoding))}.")
                yield piece
                line += piece.count("\n")
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _not_text(character: str, codec: str, *, has_key: bool) -> str:
    if character == "\0":
        problem, examples = "it has a NUL character. Remove that, or save the file as UTF-8", "utf-16-le"
    else:
        problem = f"this is not {codec.upper().removesuffix('-SIG')} text. Save the file as UTF-8"
        examples = "cp1252 or gb18030"
    return f"{problem}, or set data.encoding to its own, such as {examples}" if has_key else problem


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Whole lines, each within the limit on a row."""
    line, number = "", 1
    for piece in read_pieces(path, encoding):
        line += piece
        ended = piece[-1] == "\n"
        check_row_size(len(line) - ended, path, number)
        if ended:
            yield line
            line, number = "", number + 1
    if line:
        yield line


def check_row_size(characters: int, place: str | Path, line: int | None = None) -> None:
    if characters > MOST_ROW_CHARACTERS:
        where = f"{place}, line {line}" if line else place
        raise InputError(f"{where}: it has over {MOST_ROW_CHARACTERS:,} characters. Split it.")


def read_text(path: Path, most_characters: int = MOST_ROW_CHARACTERS) -> str:
    text = io.StringIO()
    for piece in read_pieces(path, by_line=False):
        text.write(piece)
        if text.tell() > most_characters:
            raise InputError(f"{path} has over {most_characters:,} characters. Is it the right file?")
    return text.getvalue()


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "burnish"
