"""Rows from CSV, TSV and Excel, whose cells are all text."""

import csv
import datetime
import math
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from burnish.config.text import check_row_size, read_lines
from burnish.data.cells import CommaCell, make_cell
from burnish.data.rows import FileOptions, Row, check_unpacked_size, column_key
from burnish.errors import InputError, suggest, summarize
from burnish.observe.terminal import logger

_HEADER_LINES = 10
_MOST_SHEET_ROWS = 2**20  # Excel's own limit
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|[合总總][计計])\s*[:\uff1a]?", re.IGNORECASE)
_NUMBER = re.compile(r"[$€£¥]?\s?(-?\d[\d.,]{0,30})\s?[%€]?")
_DECIMAL_COMMA = re.compile(r"[^\d.,(\[{]{0,3}(\d+,\d\d?|\d{1,3}([.\s]\d{3})+,\d+)\D{0,3}")
_THOUSANDS_POINT = re.compile(r"\D{0,3}[1-9]\d{0,2}\.\d{3}\D{0,3}")
_LOOK_AHEAD = 200_000  # characters

_Record = tuple[str, list[str]]  # where it is, and its cells


def read_csv(path: Path, options: FileOptions, delimiters: str = ",;\t|") -> Iterator[Row]:
    """The header says which of the delimiters it is. Under one column it is the first."""
    csv.field_size_limit(2**31 - 1)  # the whole row has a limit instead
    lines = read_lines(path, options.encoding)
    start = list(islice(lines, _HEADER_LINES))
    skipped, delimiter = _find_header(start, delimiters, options.known_columns)
    if any(line.strip(",;\t|\n ") for line in start[:skipped]):
        logger.info(f"{path}: the header is on line {skipped + 1}; the lines above it are skipped.")
    is_padded = bool(start) and f"{delimiter} " in start[skipped]
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_padded}
    # A pipe cannot be read twice.
    if delimiter == "\t" and path.is_file() and (line := _stray_quote(path, options.encoding, skipped)):
        logger.info(
            f"{path}: each line is one row and quotes are text, since the quote on line {line} encloses no cell."
        )
        dialect["quoting"] = csv.QUOTE_NONE
    records = _csv_records(path, chain(start[skipped:], lines), skipped, dialect)
    advice = f"Give every column a cell, and quote text that contains {delimiter!r}."
    return _without_total(_with_doubtful_points(_table_rows(records, advice, decimal_commas=delimiter == ";")))


def _count_known(cells: Iterable[str], known_columns: Collection[str]) -> int:
    return sum(column_key(cell) in known_columns for cell in cells)


def _find_header(lines: list[str], delimiters: str, known_columns: Collection[str]) -> tuple[int, str]:
    """The header's index among the first lines, and the delimiter."""
    best, best_score = (0, delimiters[0]), (-1, 0, 0)
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            names = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            score = (_count_known(names, known_columns), -index, len(names))
            if any(map(str.strip, names)) and not line.lower().startswith("sep=") and score > best_score:
                best, best_score = (index, delimiter), score
    return best


def _stray_quote(path: Path, encoding: str | None, skipped: int) -> int | None:
    """Some writers of TSV quote nothing. Then all lines have as many tabs, and a quote may be left open on one."""
    tabs, first, is_open = None, None, False
    for number, line in islice(enumerate(read_lines(path, encoding), 1), skipped, None):
        if not line.strip() and not is_open:
            continue
        tabs = line.count("\t") if tabs is None else tabs
        if not tabs or line.count("\t") != tabs or (is_open and line[0] == "\t"):  # a cell has several lines
            return None
        is_open = False
        if first is None and '"' in line:
            try:
                next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                first, is_open = number, True
    return first


def _csv_records(path: Path, lines: Iterator[str], skipped: int, dialect: dict[str, Any]) -> Iterator[_Record]:
    where, size = f"{path}, line {skipped + 1}", 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            check_row_size(size - 1, where)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            yield where, cells
            where, size = f"{path}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise InputError(f'{where}: {error}. Close each quote, and write "" for a quote inside.') from error


def _table_rows(records: Iterator[_Record], advice: str, *, decimal_commas: bool = False) -> Iterator[Row]:
    """The first record is the header."""
    where, names = next(records, ("", []))
    header = [name.strip() for name in names]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{where}: the column '{repeated[0]}' appears twice. Rename one.")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    unnamed = [index for index, name in enumerate(header[:width]) if not name]
    for where, cells in records:
        trimmed = [cell.strip("\ufeff").strip() for cell in cells]
        if not any(trimmed) or trimmed == header:  # joined files repeat the header
            continue
        if len(cells) < width or any(trimmed[width:]):
            raise InputError(f"{where}: {len(cells)} cells under {width} columns, from {cells[0][:20]!r}. {advice}")
        for index in [index for index in unnamed if trimmed[index]]:
            logger.info(f"{where}: column {index + 1} has no name, so it is not read.")
            unnamed.remove(index)
        named = ((name, cell) for name, cell in zip(header, cells, strict=False) if name)
        yield Row(where, {name: make_cell(cell, decimal_commas=decimal_commas) for name, cell in named})


def _with_doubtful_points(rows: Iterator[Row]) -> Iterator[Row]:
    """In a column that has a number like 2,5, one like 1.250 may be 1250, whatever the table's delimiter."""
    columns: set[str] = set()
    while True:
        ahead, size = [], 0
        for row in rows:
            ahead.append(row)
            columns.update(name for name, cell in row.fields.items() if _DECIMAL_COMMA.fullmatch(cell))
            if (size := size + sum(len(cell) + 1 for cell in row.fields.values())) > _LOOK_AHEAD:
                break
        if not ahead:
            return
        for row in ahead:
            doubtful = [name for name in columns if _THOUSANDS_POINT.fullmatch(row.fields[name])]
            row.fields.update({name: CommaCell(row.fields[name]) for name in doubtful})
            yield row


def _without_total(rows: Iterator[Row]) -> Iterator[Row]:
    """Leaves out a last row that is labelled as a total, and is one."""
    sums: dict[str, float] = {}
    if (last := next(rows, None)) is None:
        return
    for row in rows:
        for name, value in _numbers(last).items():
            sums[name] = sums.get(name, 0) + value
        yield last
        last = row
    numbers = _numbers(last)
    labels = [cell.strip() for name, cell in last.fields.items() if name not in numbers and cell.strip()]
    is_sum = any(name in sums and math.isclose(value, sums[name]) for name, value in numbers.items())
    if is_sum and len(labels) == 1 and _TOTAL.fullmatch(labels[0]):
        logger.info(f"{last.where} is left out, since it is the total of the rows above it.")
    else:
        yield last


def _numbers(row: Row) -> dict[str, float]:
    numbers = {}
    for name, cell in row.fields.items():
        if match := _NUMBER.fullmatch(cell.strip()):
            has_decimal_comma = isinstance(cell, CommaCell) and "," in cell
            digits = match[1].replace(".", "").replace(",", ".") if has_decimal_comma else match[1].replace(",", "")
            if digits.count(".") < 2:
                numbers[name] = float(digits)
    return numbers


def read_xlsx(path: Path, options: FileOptions) -> Iterator[Row]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and features that saving would lose
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        check_unpacked_size(path.stat().st_size, unpacked, str(path))
        with (
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            titles = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            if options.sheet and options.sheet not in values.sheetnames:
                raise InputError(f"{path} has no sheet '{options.sheet}'. {suggest(options.sheet, values.sheetnames)}")
            titles = [options.sheet] if options.sheet else titles
            sheets = {title: _sheet_records(path, values[title], formulas[title]) for title in titles}
            records = _from_header(path, sheets, options.known_columns)
            yield from _without_total(_with_doubtful_points(_table_rows(records, "Give every column a name.")))
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises anything
        raise InputError(f"{path} is not a readable Excel file ({summarize(error)}).") from error


def _from_header(path: Path, sheets: dict[str, Iterator[_Record]], known_columns: Collection[str]) -> Iterator[_Record]:
    """The records of the one sheet that has data."""
    starts = {title: start for title, records in sheets.items() if (start := list(islice(records, _HEADER_LINES)))}
    known = {title: [_count_known(cells, known_columns) for _, cells in start] for title, start in starts.items()}
    titles = [title for title in starts if any(known[title])] or list(starts)
    if len(titles) > 1:
        raise InputError(f"{path} has several sheets of data ({', '.join(titles)}). Set data.sheet to one.")
    for title in titles:
        start, skipped = starts[title], known[title].index(max(known[title]))
        where, header = start[skipped]
        if skipped or len(starts) > 1:
            logger.info(f"{where} is the header; any rows above it and other sheets are skipped.")
        for where, cells in chain(start[skipped:], sheets[title]):
            yield where, cells + [""] * (len(header) - len(cells))


def _sheet_records(path: Path, values: Any, formulas: Any) -> Iterator[_Record]:
    """Those that are not blank."""
    values.reset_dimensions()  # some writers state too few rows
    formulas.reset_dimensions()
    has_errors = False
    for number, (cells, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        where = f"{path}, sheet '{values.title}', row {number}"
        if number > _MOST_SHEET_ROWS:
            raise InputError(f"{where}: a sheet has at most {_MOST_SHEET_ROWS:,} rows. Save the data as CSV.")
        for cell, source in zip(cells, sources, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"{where}: the formula in {cell.coordinate} was never computed. "
                    "Open the file in a spreadsheet program and save it, or store the cell as text."
                )
            if cell.data_type == "e" and not has_errors:
                has_errors = True
                logger.info(
                    f"{where}: the error {cell.value} in {cell.coordinate}, and any other, is read as a blank cell."
                )
        texts = [_shown(cell) for cell in cells]
        check_row_size(sum(map(len, texts)), where)
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            yield where, texts


def _shown(cell: Any) -> str:
    """A cell as a person would write it. An error, such as #N/A, is no value."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # Excel keeps 15 digits, so that 0.1 + 0.2 shows as 0.3.
        number, style = Decimal(value if isinstance(value, int) else f"{value:.15g}"), cell.number_format
        if style.endswith("%") and not style.endswith("\\%"):
            return f"{number.scaleb(2):f}%"
        return f"{number:f}".zfill(len(style) if set(style) == {"0"} else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("_x000D_\n", "\n")  # Excel's way to store Windows' line end
