"""Benchmarks' official prediction files: ours written from the store, and anyone's read for scoring."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Benchmark, Reference, SampleId
from kv_lm_eval.runs.files import Row, Schema, digest, read_json, write_jsonl
from kv_lm_eval.runs.rows import read_rows
from kv_lm_eval.runs.study import Experiment, Outcome, Study, in_table_order, outcome_of

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary

# Holds what the official rows cannot: the setting, and each row's sample and cache size. Official scorers skip it.
DETAILS = "experiment.json"
_DETAILS_SCHEMA = {"study": dict, "experiment": dict, "tasks": dict}


class FileBenchmark(Benchmark):
    """A benchmark with a folder of prediction files per experiment."""

    prediction_folder: str
    prediction_schema: ClassVar[Schema]
    prediction_field: ClassVar[str] = "pred"
    default_scoring: ClassVar[Mapping[str, Any]] = {}

    def prediction_file(self, task: str) -> str:
        return f"{task}.jsonl"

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

    def folder_of(self, experiment: Experiment) -> Path:
        if compressor := experiment.compression.get("compressor"):
            return Path(f"{compressor}_pred", experiment.name.removeprefix(f"{compressor}_"), "result")
        return Path(self.prediction_folder, experiment.name)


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


@dataclass(frozen=True)
class PredictionFolder:
    benchmark: FileBenchmark
    name: str
    path: Path
    files: Mapping[str, Path]  # by task
    compressor: str = ""  # whose prompts were read

    def read(self) -> Study:
        """A study of one experiment. Without details that match the files, only the folder's name is known."""
        found = {}
        for task, path in self.files.items():
            rows = list(read_rows(path, self.benchmark.prediction_schema))
            if rows:
                outputs = [row[self.benchmark.prediction_field] for _, row in rows]
                found[task] = outputs, self.benchmark.references(task, rows, predicted=True)
        if not found:
            raise UsageError(f"{self.path} holds no predictions.")
        if (path := self.path / DETAILS).is_file():
            details = read_json(path, _DETAILS_SCHEMA)
            if all(
                details["tasks"].get(task, {}).get("checksum") == digest(texts) for task, (texts, _) in found.items()
            ):
                return self._with_details(found, details)
        outcomes: dict[SampleId, Outcome] = {}
        for task, (texts, _) in found.items():
            outcomes |= {(task, at): outcome_of(text) for at, text in enumerate(texts)}
        references = {task: references for task, (_, references) in found.items()}
        compression = {"compressor": self.compressor} if self.compressor else {}
        experiments = [Experiment(self.name, outcomes=outcomes, compression=compression)]
        return Study(
            self.benchmark, self.name, self.name, {}, self.benchmark.default_scoring, references, {}, experiments
        )

    def _with_details(self, found: Mapping[str, tuple[list[str], list[Reference]]], details: Row) -> Study:
        experiment = Experiment(self.name, **details["experiment"])
        study = Study(self.benchmark, **details["study"], experiments=[experiment])
        for task, facts in details["tasks"].items():
            known = {int(at): reference for at, reference in facts["absent"].items()}
            if task in found:
                for at, cache, output, reference in zip(facts["samples"], facts["caches"], *found[task], strict=True):
                    experiment.outcomes[task, at] = Outcome(output, cache, at in facts["unfinished"])
                    known[at] = reference
            elif facts["samples"]:  # its file was deleted
                continue
            study.references[task] = [known[at] for at in sorted(known)]
        return study


def read_predictions(folders: Iterable[PredictionFolder], scoring: Mapping[str, Any]) -> list[Study]:
    """Experiments of one run come back as one study, so that they are paired with its dense one.

    `scoring` overrides the options that the experiments ran with.
    """
    studies: list[Study] = []
    for study in (folder.read() for folder in folders):
        if mate := next((each for each in studies if _same_run(each, study)), None):
            mate.experiments = in_table_order(mate.experiments + study.experiments)
            mate.references |= study.references
        else:
            studies.append(study)
    return [
        replace(each, scoring={**each.scoring, **scoring}, protocol={**each.protocol, **scoring}) for each in studies
    ]


def _same_run(first: Study, second: Study) -> bool:
    same_facts = all(getattr(first, name) == getattr(second, name) for name in ("benchmark", "name", "provenance"))
    same_samples = all(first.references.get(task, own) == own for task, own in second.references.items())
    return bool(first.provenance) and same_facts and same_samples
