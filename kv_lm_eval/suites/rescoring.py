"""Scores prediction folders. It needs no model, and imports no torch."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kv_lm_eval.report import print_tables, write_table_json
from kv_lm_eval.runs.predictions import PredictionFolder, read_predictions
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.store import Store


def score_folders(
    folders: Sequence[PredictionFolder],
    scoring: Mapping[str, Any],
    root: Path,
    output_dir: Path,
    options: argparse.Namespace,
) -> list[Summary]:
    """The official score files go to the same place under `output_dir` as the predictions have under `root`."""
    studies = read_predictions(folders, scoring)
    with Scorer(Store(output_dir)) as scorer:
        scorer.score(studies)
    summaries = [summarise(study) for study in studies]
    by_name = {(folder.benchmark.name, folder.name): folder for folder in folders}
    for summary in summaries:
        for experiment in summary.study.experiments:
            folder, scored = (
                by_name[summary.study.benchmark.name, experiment.name],
                {task for task, _ in experiment.outcomes},
            )
            files = {task: output_dir / path.relative_to(root) for task, path in folder.files.items() if task in scored}
            folder.benchmark.write_scores(summary, experiment, files)
    print_tables(summaries, options.tolerance)
    if options.output_file:
        write_table_json(summaries, options.output_file, options.tolerance)
    return summaries
