"""Reads anyone's prediction files as studies."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kv_lm_eval.runs.benchmark import Reference, SampleId, load_benchmark
from kv_lm_eval.runs.files import Row, digest, read_json
from kv_lm_eval.runs.predictions import DETAILS, FileBenchmark
from kv_lm_eval.runs.rows import read_rows, rows_stem
from kv_lm_eval.runs.study import Experiment, Outcome, Study, in_table_order, outcome_of

_DETAILS_SCHEMA = {"study": dict, "experiment": dict, "tasks": dict}
# Files that lie among predictions and hold none: scores, details and RULER's samples.
_COMPANION = re.compile(r"(result|summary(-\w+)?|submission|metrics|experiment|run_meta|source|validation)(_\d+)?")
logger = logging.getLogger(__name__)


def row_files(folder: Path) -> list[Path]:
    """The files of a folder that may hold predictions."""
    stems = {path: rows_stem(path) for path in sorted(folder.glob("[!.]*")) if path.is_file()}
    return [path for path, stem in stems.items() if stem and not _COMPANION.fullmatch(stem)]


def leave_out(path: Path, reason: str) -> None:
    logger.warning("%s is left out: %s.", path, reason)


@dataclass(frozen=True)
class Predictions:
    """What one experiment's files held, in values that the store can keep."""

    benchmark: str
    name: str
    compressor: str  # whose prompts were read
    outputs: Mapping[str, list[str]]  # by task
    references: Mapping[str, list[Reference]]
    details: Row | None  # our own file's content, if it matches the outputs

    def study(self) -> Study:
        """A study of one experiment. Without details, only its name is known."""
        benchmark = load_benchmark(self.benchmark)
        assert isinstance(benchmark, FileBenchmark)
        if self.details:
            return self._with_details(benchmark, self.details)
        outcomes: dict[SampleId, Outcome] = {}
        for task, texts in self.outputs.items():
            outcomes |= {(task, at): outcome_of(text) for at, text in enumerate(texts)}
        compression = {"compressor": self.compressor} if self.compressor else {}
        experiments = [Experiment(self.name, outcomes=outcomes, compression=compression)]
        return Study(
            benchmark, self.name, self.name, {}, benchmark.default_scoring, dict(self.references), {}, experiments
        )

    def _with_details(self, benchmark: FileBenchmark, details: Row) -> Study:
        experiment = Experiment(self.name, **details["experiment"])
        study = Study(benchmark, **details["study"], experiments=[experiment])
        for task, facts in details["tasks"].items():
            known = {int(at): reference for at, reference in facts["absent"].items()}
            if task in self.outputs:
                rows = zip(facts["samples"], facts["caches"], self.outputs[task], self.references[task], strict=True)
                for at, cache, output, reference in rows:
                    experiment.outcomes[task, at] = Outcome(output, cache, at in facts["unfinished"])
                    known[at] = reference
            elif facts["samples"]:  # its file was deleted
                continue
            study.references[task] = [known[at] for at in sorted(known)]
        return study


@dataclass(frozen=True)
class PredictionFolder:
    """Where one experiment's files are."""

    benchmark: FileBenchmark
    name: str
    path: Path
    files: dict[str, list[Path]] = field(default_factory=dict)  # by task; a task's files are its consecutive parts
    compressor: str = ""
    is_shared: bool = False  # other experiments' files lie in the same folders, so its scores need a place of their own

    def rows(self, task: str) -> list[tuple[str, Row]]:
        rows = []
        for path in self.files[task]:
            own = [(where, self.benchmark.checked_prediction(row, where)) for where, row in read_rows(path, {})]
            if not own:
                leave_out(path, "it has no rows")
            rows += own
        return rows

    def read(self) -> Predictions:
        outputs, references = {}, {}
        for task in self.files:
            if rows := self.rows(task):
                outputs[task] = [row[self.benchmark.prediction_field] for _, row in rows]
                references[task] = self.benchmark.references(task, rows, predicted=True)
        details = None
        if (path := self.path / DETAILS).is_file() and not self.is_shared:
            details = read_json(path, _DETAILS_SCHEMA)
            if any(details["tasks"].get(task, {}).get("checksum") != digest(outputs[task]) for task in outputs):
                details = None
        return Predictions(self.benchmark.name, self.name, self.compressor, outputs, references, details)

    def places(self, root: Path) -> dict[str, Path]:
        """For each task, the path under an output folder beside which its scores go."""
        if self.is_shared:
            folder = Path("scores", self.benchmark.name, self.name.replace("/", "_"))
            return {task: folder / self.benchmark.prediction_file(task) for task in self.files}
        return {task: paths[0].relative_to(root) for task, paths in self.files.items()}


def as_studies(predictions: Sequence[Predictions], scoring: Mapping[str, Any]) -> list[Study]:
    """Experiments of one run come back as one study, so that they are paired with its dense one.

    `scoring` overrides the options that the experiments ran with.
    """
    studies: list[Study] = []
    for study in (each.study() for each in predictions if each.outputs):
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
