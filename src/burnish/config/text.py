"""Opening text files as people save them. No function here holds more text than its limit."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from burnish.errors import InputError

# Tokenising takes about 170 bytes a character, so a row of this size takes about 0.7 GB.
MOST_ROW_CHARACTERS = 4_000_000
PIECE_CHARACTERS = 2**16

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _open_zstd(path: Path, _mode: str) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def read_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines ending in \\n, whatever the file's line ends or compression. A long line comes in several pieces.

    `encoding` is `data.encoding`, for a file that has that key. A byte-order mark wins over it.
    """
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as raw:
            start = raw.peek(4)
            codec = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), encoding or "utf-8")
            # Undecodable bytes become lone surrogates, so that the error can name their line.
            text, line = io.TextIOWrapper(raw, codec, errors="surrogateescape"), 1
            while piece := text.readline(PIECE_CHARACTERS):
                if "\0" in piece or not is_unicode(piece):
                    other = ", or set data.encoding to its own, such as cp1252 or gb18030" if encoding else ""
                    name = codec.upper().removesuffix("-SIG")
                    raise InputError(f"{path}, line {line}: this is not {name} text. Save the file as UTF-8{other}.")
                yield piece
                line += piece[-1] == "\n"
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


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
    for piece in read_pieces(path):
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
