"""Finds and reads a task's rows, in a folder or on the Hugging Face hub."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.downloads import download_dataset_file
from kv_lm_eval.runs.files import Row, checked_row, parse_json, read_jsonl
from longbench.suite import Suite

Source = Path | zipfile.Path


def _folders(data_dir: Path, archive: str | None) -> list[Source]:
    """The folder itself, and the `data` folder that the hub's archive unpacks to, whether unpacked or not."""
    folders: list[Source] = [data_dir, data_dir / "data"]
    if archive and (data_dir / archive).is_file():
        if not zipfile.is_zipfile(data_dir / archive):
            raise UsageError(f"{data_dir / archive} is not a zip file.")
        folders.append(zipfile.Path(data_dir / archive, "data/"))
    return folders


def find_source(suite: Suite, task: str, data_dir: Path | None) -> Source | None:
    names = suite.data_files(task)
    if data_dir is None:
        data_dir = download_dataset_file(suite.repository, suite.archive or names[0]).parent
    elif not data_dir.is_dir():
        raise UsageError(f"--data_dir {data_dir} is not a folder.")
    paths = (folder / name for folder in _folders(data_dir, suite.archive) for name in names)
    return next((path for path in paths if path.is_file()), None)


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
