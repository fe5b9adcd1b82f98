"""Scores prediction folders. It needs no model, and imports no torch."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kv_lm_eval.report import print_tables, write_table_json
from kv_lm_eval.runs.predictions import PredictionFolder
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import Study


def score_studies(
    studies: Sequence[Study],
    folders: Sequence[PredictionFolder],
    root: Path,
    output_dir: Path,
    options: argparse.Namespace,
    show: bool = True,
) -> list[Summary]:
    """The official score files of `folders` go to the same place under `output_dir` as those have under `root`."""
    with Scorer(Store(output_dir)) as scorer:
        scorer.score(studies)
    summaries = [summarise(study) for study in studies]
    by_name = {(folder.benchmark.name, folder.name): folder for folder in folders}
    for summary in summaries:
        for experiment in summary.study.experiments:
            if folder := by_name.get((summary.study.benchmark.name, experiment.name)):
                scored = {task for task, _ in experiment.outcomes}
                files = {
                    task: output_dir / folder.files[task].relative_to(root) for task in folder.files if task in scored
                }
                folder.benchmark.write_scores(summary, experiment, files)
    if show:
        print_tables(summaries, options.tolerance)
    if options.output_file:
        write_table_json(summaries, options.output_file, options.tolerance)
    return summaries
