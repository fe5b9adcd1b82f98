"""Finds and reads a task's rows, in a folder or on the Hugging Face hub."""

import logging
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.files import Row
from kv_lm_eval.runs.rows import find_rows, read_rows
from kv_lm_eval.suites.options import chosen_names
from longbench.suite import Suite

Source = Path | zipfile.Path
logger = logging.getLogger("kv_lm_eval.longbench")


def find_source(suite: Suite, task: str, data_dir: Path | None) -> Source | None:
    names = suite.data_files(task)
    if data_dir is None:
        return suite.download(names[0])
    with suppress(MissingDataError):
        return find_rows(data_dir, names, task)
    archive = data_dir / "data.zip"
    return zipfile.Path(archive, f"data/{names[0]}") if zipfile.is_zipfile(archive) else None


def chosen_tasks(suite: Suite, given: Sequence[str], among: Sequence[Suite] = ()) -> list[str]:
    """Names may also be tasks of the suites in `among`."""
    known = dict.fromkeys(task for each in (suite, *among) for task in each.tasks)
    names = (
        name.lower().removesuffix("_e") if f"{name.lower()}.jsonl" in _data_files([suite, *among]) else name
        for name in given
    )
    return chosen_names(f"task of {suite.name}", names, known)


def _data_files(suites: Sequence[Suite]) -> list[str]:
    return [suite.data_files(task)[0] for suite in suites for task in suite.tasks]


def find_sources(suite: Suite, given: Sequence[str] | None, data_dir: Path | None) -> dict[str, Source]:
    """Of the tasks given, or else of all that can be found."""
    tasks = chosen_tasks(suite, given or list(suite.tasks))
    sources = {task: find_source(suite, task, data_dir) for task in tasks}
    found = {task: source for task, source in sources.items() if source is not None and source.is_file()}
    missing = [suite.data_files(task)[0] for task in tasks if task not in found]
    if missing and (given or len(missing) == len(tasks)):
        raise UsageError(f"{data_dir or suite.repository} has no {', '.join(missing)}.")
    if missing:
        logger.warning("%s has no %s, so these tasks are left out.", data_dir, ", ".join(missing))
    return found


def first_rows(suite: Suite, source: Source, limit: int | None) -> tuple[list[tuple[str, Row]], bool]:
    """The rows, and whether the limit left any out."""
    rows = list(islice(read_rows(source, suite.row_schema), limit and limit + 1))
    if not rows:
        raise UsageError(f"{source} has no rows.")
    return rows[:limit], bool(limit and len(rows) > limit)
