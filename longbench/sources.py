"""Finds and reads a task's rows, in a folder or on the Hugging Face hub."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.files import Row, checked_row, find_data, parse_json, read_jsonl
from longbench.suite import Suite

Source = Path | zipfile.Path


def find_source(suite: Suite, task: str, data_dir: Path | None) -> Source | None:
    names = suite.data_files(task)
    if data_dir is None:
        return suite.download(names[0])
    with suppress(MissingDataError):
        return find_data(data_dir, names, task)
    archive = data_dir / "data.zip"
    return zipfile.Path(archive, f"data/{names[0]}") if zipfile.is_zipfile(archive) else None


def read_rows(suite: Suite, source: Source, limit: int | None = None) -> Iterator[tuple[str, Row]]:
    if source.name.endswith(".json"):
        rows = parse_json(source.read_bytes(), str(source))
        if not isinstance(rows, list):
            raise UsageError(f"{source} should hold a list of rows.")
        for number, row in enumerate(rows[:limit], 1):
            where = f"{source}, row {number}"
            yield where, checked_row(row, suite.row_schema, where)
    else:
        with source.open("rb") as lines:
            yield from islice(read_jsonl(lines, suite.row_schema, source), limit)
