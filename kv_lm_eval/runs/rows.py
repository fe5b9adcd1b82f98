"""The one reader of users' rows: JSON Lines, JSON, CSV and Parquet, compressed or not.

pyarrow reads Parquet. Its readers of text would change values: they make a timestamp of "2024-01-02", and let an
unclosed quote swallow the rows after it. So JSON and CSV go through Python's strict parsers.
"""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import IO, Any

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.cells import Cell
from kv_lm_eval.runs.files import (
    COMPRESSIONS,
    Readable,
    Row,
    Schema,
    checked_row,
    decoded,
    find_data,
    opened,
    parse_json,
    read_whole,
)
from kv_lm_eval.sizes import LIMITS, check_size

FORMATS = "JSON Lines, JSON, CSV or Parquet"
_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = ",;\t|"
_HEADER_LINES = 10  # a title may stand above the header
_PARQUET_BATCH = 16  # rows; one may hold a book

Placed = Iterator[tuple[str, Any]]  # ("file, line n", row)


def _uncompressed_name(path: Readable) -> PurePath:
    name = PurePath(path.name)
    return PurePath(name.stem) if name.suffix.lower() in COMPRESSIONS else name


def rows_stem(path: Readable) -> str | None:
    """The stem, "qasper" for qasper.csv.gz. None if the name is not that of a file of rows."""
    name = _uncompressed_name(path)
    return name.stem if name.suffix.lower() in _SUFFIXES else None


def find_rows(folder: Path, names: Sequence[str], title: str) -> Path:
    """As `find_data`. Where no file has one of these names, it may have their stem and any other format."""
    try:
        return find_data(folder, names, title)
    except MissingDataError as missing:
        for place in ("", "*/"):
            for stem in (PurePath(place + name).with_suffix("") for name in names):
                paths = [path for path in folder.glob(f"{stem}.*") if path.is_file() and not path.name.startswith(".")]
                found = sorted(path for path in paths if PurePath(rows_stem(path) or "_").match(stem.name))
                if len(found) > 1:
                    raise UsageError(f"{title} could be {found[0]} or {found[1]}. Keep one of them there.") from None
                if found:
                    return found[0]
        raise missing


def read_rows(path: Readable, schema: Schema) -> Iterator[tuple[str, Row]]:
    """Yields ("file, line n", row), and reads only as far as it is asked. A name of no known format means JSON."""
    suffix = _uncompressed_name(path).suffix.lower()
    if suffix == ".parquet":
        rows = _parquet_rows(path, schema)
    elif suffix in (".csv", ".tsv"):
        rows = _csv_rows(path, schema, "\t" if suffix == ".tsv" else _DELIMITERS)
    else:
        rows = _json_rows(path)
    for where, row in rows:
        yield where, checked_row(row, schema, where)


def read_texts(path: Readable) -> Iterator[str]:
    """The field `text` of each row."""
    return (row["text"] for _, row in read_rows(path, {"text": str}))


def _lines(file: IO[bytes], path: Readable) -> Iterator[tuple[str, bytes]]:
    """Bytes split only at newlines, where text would split at U+2028 too."""
    for number, line in enumerate(iter(lambda: file.readline(LIMITS["bytes in a row"] + 1), b""), 1):
        where = f"{path}, line {number}"
        check_size("bytes in a row", len(line), where)
        yield where, line


def _is_one_json_value(path: Readable) -> bool:
    """A list, or an object laid out over lines. The name cannot tell: C4's .json files are JSON Lines."""
    with opened(path) as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    return start.startswith(b"[") or start.partition(b"\n")[0].strip() == b"{"


def _json_rows(path: Readable) -> Placed:
    if _is_one_json_value(path):
        value = parse_json(read_whole(path), str(path))
        for number, row in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"{path}, row {number}", row
        return
    with opened(path) as file:
        for where, line in _lines(file, path):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield where, parse_json(line, where)


def _csv_lines(file: IO[bytes], path: Readable) -> Iterator[str]:
    """Line ends stay as they are, since a cell may hold them. A lone carriage return ends a line too."""
    for place, (where, line) in enumerate(_lines(file, path)):
        text = decoded(line, where, encoding="utf-8" if place else "utf-8-sig")
        yield from io.StringIO(text, newline="")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter; otherwise a leading space belongs to the text


def _column_names(line: str, delimiter: str, schema: Schema) -> list[str]:
    """A column takes the schema's spelling, whatever its case and the spaces around it."""
    spellings = {name.lower(): name for name in schema}
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    return [name if name in schema else spellings.get(name.lower(), name) for name in names]


def _find_header(lines: Iterator[str], schema: Schema, delimiters: str, path: Readable) -> _Header:
    """The first line that names all fields which a row must have."""
    required = [name for name, kind in schema.items() if type(None) not in getattr(kind, "__args__", ())]
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        if line.lower().startswith("sep="):  # Excel's hint
            continue
        splits = [(delimiter, _column_names(line, delimiter, schema)) for delimiter in delimiters]
        fitting = [(delimiter, names) for delimiter, names in splits if any(names) and set(required) <= set(names)]
        if fitting:
            delimiter, names = max(fitting, key=lambda split: len(split[1]))
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise UsageError(f"{path}, line {number} has two columns named {repeated[0]!r}.")
            return _Header(number, delimiter, names, spaced=f"{delimiter} " in line)
    raise UsageError(f"{path} has no header line that names the columns {', '.join(required)}.")


def _csv_rows(path: Readable, schema: Schema, delimiters: str) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes in a row"]))
    with opened(path) as file:
        lines = _csv_lines(file, path)
        header = _find_header(lines, schema, delimiters, path)
        names, delimiter = header.names, header.delimiter
        records = csv.reader(lines, delimiter=delimiter, skipinitialspace=header.spaced, strict=True)
        while True:
            where = f"{path}, line {header.line + 1 + records.line_num}"
            try:
                cells = next(records, None)
            except csv.Error as error:
                raise UsageError(f"{where} is not valid CSV: {error}. Check its quotes.") from None
            if cells is None:
                return
            is_empty_text = len(names) == len(cells) == 1  # a row of a file with one column, unlike a blank line
            if not is_empty_text and not "".join(cells).strip():
                continue
            check_size("bytes in a row", sum(map(len, cells)), where)
            if len(cells) != len(names):
                raise UsageError(
                    f"{where} has {len(cells)} cells, and the header has {len(names)}. "
                    f"Put quotes around text that holds {delimiter!r} or a line break."
                )
            if [cell.strip().lower() for cell in cells] == [name.lower() for name in names] and len(names) > 1:
                raise UsageError(f"{where} repeats the header. Delete that line.")
            yield where, {name: Cell(cell) for name, cell in zip(names, cells, strict=True) if name}


def _parquet_rows(path: Readable, schema: Schema) -> Placed:
    import pyarrow
    import pyarrow.parquet

    is_compressed = _uncompressed_name(path).name != path.name
    with io.BytesIO(read_whole(path)) if is_compressed else opened(path) as file:  # Parquet is read from its end
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_BATCH, use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                where = f"{path}, row {number}"
                # The schema's fields must have their type. In others, what JSON lacks, such as a date, becomes text.
                as_json = json.dumps(checked_row(row, schema, where), default=str, ensure_ascii=False)
                check_size("bytes in a row", len(as_json), where)
                yield where, json.loads(as_json)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is not valid Parquet: {error}") from None
