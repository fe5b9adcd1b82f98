"""Scores prediction folders. It needs no model, and imports no torch."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.report import print_tables, report_store, write_table_json
from kv_lm_eval.runs.exports import open_folder
from kv_lm_eval.runs.outputs import drafting, files_under
from kv_lm_eval.runs.outside import remember
from kv_lm_eval.runs.prediction_folders import PredictionFolder, Predictions, row_files
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import Study


def read_folders(folders: Sequence[PredictionFolder], root: Path) -> list[Predictions]:
    predictions = [folder.read() for folder in folders]
    if folders and not any(each.outputs for each in predictions):
        raise UsageError(f"{root} holds no predictions: the files have no rows.")
    return predictions


class Rescoring:
    """One command's scoring of the predictions under `root`."""

    def __init__(self, scorer: Scorer, root: Path, options: argparse.Namespace) -> None:
        self.scorer, self.root, self.options = scorer, root, options
        self.output = open_folder(scorer)
        # A root inside the output folder keeps its name when both are moved.
        source, output_dir = root.resolve(), self.output.path.resolve()
        self.source = (source.relative_to(output_dir) if source.is_relative_to(output_dir) else source).as_posix()

    def score(self, studies: Sequence[Study], show: bool = True) -> list[Summary]:
        self.scorer.score(studies)
        summaries = [summarise(study) for study in studies]
        if show:
            print_tables(summaries, self.options.tolerance)
        if self.options.output_file:
            write_table_json(summaries, self.options.output_file, self.options.tolerance)
        return summaries

    def report_all(
        self, benchmarks: Sequence[str], predictions: Sequence[Predictions], scoring: Mapping[str, Any]
    ) -> list[Summary]:
        """Adds all that the root holds of these benchmarks to the output folder's reports. Returns all their rows."""
        remember(self.scorer.store, self.source, benchmarks, predictions, scoring)
        return report_store(self.scorer, self.output, self.options.tolerance)

    def _was_rewritten(self, folder: PredictionFolder) -> bool:
        """The store was ahead of the files that were read. It has since written its predictions, and their scores."""
        output_dir = self.output.path.resolve()
        places = {paths[0].parent.resolve() for paths in folder.files.values()}
        return any(path.suffix == ".jsonl" and output_dir / path.parent in places for path in self.output.changed)

    def _places(self, folder: PredictionFolder) -> dict[str, Path]:
        """Scores never go beside other predictions than their own."""
        places = folder.places(self.root)
        is_elsewhere = self.root.resolve() != self.output.path.resolve()
        if is_elsewhere and any(row_files(self.output.path / path.parent) for path in places.values()):
            return {task: "scores" / path for task, path in places.items()}
        return places

    def write_scores(self, summaries: Sequence[Summary], folders: Sequence[PredictionFolder]) -> list[Path]:
        """Writes the official score files of `folders`, and returns their paths."""
        by_name = {(each.benchmark.name, each.name): each for each in folders if not self._was_rewritten(each)}
        written = []
        for summary in summaries:
            for experiment in summary.study.experiments:
                if folder := by_name.get((summary.study.benchmark.name, experiment.name)):
                    scored = {task for task, _ in experiment.outcomes}
                    places = {task: path for task, path in self._places(folder).items() if task in scored}
                    group = f"scores of {folder.benchmark.name} {folder.name} in {self.source}"
                    with self.output.edition(group) as edition, drafting() as draft:
                        files = {task: draft / path for task, path in places.items()}
                        folder.benchmark.write_scores(summary, experiment, files)
                        edition.add(draft)
                        written += [self.output.place_of(path) for path in files_under(draft)]
        return written


@contextmanager
def rescoring(root: Path, output_dir: Path, options: argparse.Namespace) -> Iterator[Rescoring]:
    with Scorer(Store(output_dir)) as scorer:
        yield Rescoring(scorer, root, options)
