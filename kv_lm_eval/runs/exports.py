"""Puts benchmarks' own files into an output folder, and takes over those that releases up to 0.2.0 put there."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.outputs import OutputFolder, drafting, files_under
from kv_lm_eval.runs.predictions import FileBenchmark
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.study import load_studies

_EXPORTS = "exports"
_REPORT_FOLDERS = ("tables", "excel_log", "plots")


def export_all(summaries: Sequence[Summary], folder: OutputFolder) -> list[Summary]:
    """An experiment whose folder holds others' predictions gets another folder, and is named after it."""
    exported = []
    with folder.edition(_EXPORTS) as edition:
        for summary in summaries:
            study, benchmark, renamed = summary.study, summary.study.benchmark, False
            with drafting() as draft:
                benchmark.export(summary, draft)
                if isinstance(benchmark, FileBenchmark):
                    for experiment in study.experiments:
                        suffix = edition.place_folder(draft, benchmark.home_of(experiment), benchmark.is_data)
                        experiment.name += suffix
                        renamed |= bool(suffix)
                edition.add(draft)
            exported.append(summarise(study) if renamed else summary)
    return exported


def open_folder(scorer: Scorer) -> OutputFolder:
    """The folder of the scorer's store. Call it before scoring others' files."""
    store, folder = scorer.store, OutputFolder(scorer.store)
    # The releases that kept no note of their files named no rules for replies either.
    early_plans = sorted(key for key, plan in store["plan"].items() if "replies" not in plan)
    only_scores = bool(store["score"]) and not store["plan"]  # left by scoring others' files
    if digest(early_plans) not in store["takeover"]:
        if early_plans or only_scores:
            _take_over(folder, scorer, early_plans)
        store.put("takeover", digest(early_plans), True)
    return OutputFolder(store)


def _take_over(folder: OutputFolder, scorer: Scorer, plans: Sequence[str]) -> None:
    """Reports count as the store's. Prediction files do if the store holds all their rows."""
    noted = {Path(file["path"]) for file in folder.earlier_files}

    def claim(paths: Sequence[Path], group: str) -> None:
        for path in paths:
            if path not in noted and (folder.path / path).is_file():
                folder.claim(path, folder.path / path, group)

    studies = load_studies(folder.store, only=plans)
    scorer.score(studies)
    for study in studies:
        with drafting() as draft:
            study.benchmark.export(summarise(study), draft)
            groups = [[path] for path in files_under(draft)]
            if isinstance(study.benchmark, FileBenchmark):  # scores and details go with their predictions
                homes = [study.benchmark.home_of(experiment) for experiment in study.experiments]
                groups = [[home / name for name in files_under(draft / home)] for home in homes]
            for paths in groups:
                if all(_holds_rows(draft / path, folder.path / path) for path in paths if path.suffix == ".jsonl"):
                    claim(paths, _EXPORTS)
    for name in _REPORT_FOLDERS:
        claim([name / path for path in files_under(folder.path / name)], "early reports")


def _holds_rows(ours: Path, present: Path) -> bool:
    if not present.is_file():
        return True
    try:
        return _rows_without_numbers(present) <= _rows_without_numbers(ours)
    except (ValueError, AttributeError):  # not rows of JSON, so not ours
        return False


def _rows_without_numbers(path: Path) -> set[str]:
    """A row may hold scores, and those change with a metric's version."""
    rows = set()
    for line in path.read_bytes().splitlines():
        row: dict[str, Any] = json.loads(line)
        rows.add(digest({name: value for name, value in row.items() if not isinstance(value, int | float)}))
    return rows
