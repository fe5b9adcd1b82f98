"""Benchmarks' official prediction files, and how ours are written from the store."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kv_lm_eval.runs.benchmark import Benchmark, Reference
from kv_lm_eval.runs.files import Row, Schema, checked_row, digest, write_jsonl
from kv_lm_eval.runs.study import Experiment, Outcome, Study

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary

# Holds what the official rows cannot: the setting, and each row's sample and cache size. Official scorers skip it.
DETAILS = "experiment.json"


class FileBenchmark(Benchmark):
    """A benchmark with a folder of prediction files per experiment."""

    prediction_folder: str
    prediction_schema: ClassVar[Schema]
    prediction_aliases: ClassVar[Mapping[str, str]] = {}  # the other name that a field may have in others' files
    prediction_field: ClassVar[str] = "pred"
    default_scoring: ClassVar[Mapping[str, Any]] = {}

    def prediction_file(self, task: str) -> str:
        return f"{task}.jsonl"

    @abstractmethod
    def task_of(self, path: Path) -> str | None:
        """The task whose predictions a file holds, going by its name."""

    def is_data(self, path: Path) -> bool:
        """Whether a scorer would read this file of an experiment's folder."""
        return path.name == DETAILS or self.task_of(path) is not None

    def checked_prediction(self, row: Row, where: str) -> Row:
        """A row of anyone's prediction file, with the fields of `prediction_schema`."""
        aliased = {name: row[alias] for name, alias in self.prediction_aliases.items() if alias in row}
        return checked_row(aliased | row, self.prediction_schema, where)

    def prediction_row(self, output: str, reference: Reference) -> Row:
        return {self.prediction_field: output, **reference}

    @abstractmethod
    def references(self, task: str, rows: Sequence[tuple[str, Row]], predicted: bool) -> list[Reference]:
        """What the metric needs of each (place, row): rows of data, or with `predicted`, of a prediction file."""

    @abstractmethod
    def write_scores(self, summary: "Summary", experiment: Experiment, files: Mapping[str, Path]) -> None:
        """Writes what the official scorer would, beside each task's prediction file."""

    def export(self, summary: "Summary", output_dir: Path) -> None:
        for experiment in summary.study.experiments:
            folder = output_dir / self.folder_of(experiment)
            self.write_scores(summary, experiment, _write_experiment(self, summary.study, experiment, folder))

    def home_of(self, experiment: Experiment) -> Path:
        """The folder with all of an experiment's files."""
        if compressor := experiment.compression.get("compressor"):
            return Path(f"{compressor}_pred", experiment.name.removeprefix(f"{compressor}_"))
        return Path(self.prediction_folder, experiment.name)

    def folder_of(self, experiment: Experiment) -> Path:
        """The folder with its predictions."""
        return self.home_of(experiment) / "result" if experiment.compression else self.home_of(experiment)


def _row(benchmark: FileBenchmark, outcome: Outcome, reference: Reference) -> Row:
    official = benchmark.prediction_row(outcome.output, reference)
    return {**outcome.fields, "pred": outcome.output, **official} if outcome.fields else official


def _write_experiment(benchmark: FileBenchmark, study: Study, experiment: Experiment, folder: Path) -> dict[str, Path]:
    files, tasks = {}, {}
    for task, references in study.references.items():
        done = {at: experiment.outcomes[task, at] for at in range(len(references)) if (task, at) in experiment.outcomes}
        if done:
            files[task] = folder / (f"{task}.jsonl" if experiment.compression else benchmark.prediction_file(task))
            write_jsonl(files[task], (_row(benchmark, each, references[at]) for at, each in done.items()))
        tasks[task] = {
            "checksum": digest([outcome.output for outcome in done.values()]),
            "samples": list(done),
            "absent": {at: reference for at, reference in enumerate(references) if at not in done},
            "caches": [outcome.cache for outcome in done.values()],
            "unfinished": [at for at, outcome in done.items() if outcome.unfinished],
        }
    details = {
        "format": 1,
        "study": {name: getattr(study, name) for name in ("name", "model", "protocol", "scoring", "provenance")},
        "experiment": {name: getattr(experiment, name) for name in ("method", "parameters", "setting", "compression")},
        "tasks": tasks,
    }
    write_jsonl(folder / DETAILS, [details])
    return files
