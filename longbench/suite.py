"""What the four benchmarks of this package have in common."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kv_lm_eval.runs.downloads import download_dataset_file
from kv_lm_eval.runs.files import Row, Schema, write_json
from kv_lm_eval.runs.predictions import FileBenchmark
from kv_lm_eval.runs.rows import rows_stem
from kv_lm_eval.runs.study import Experiment, Study

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary


@dataclass(frozen=True)
class TaskSpec:
    template: str
    new_tokens: int
    chat: bool = True


class Suite(FileBenchmark):
    tasks: Mapping[str, TaskSpec]
    repository: ClassVar[str]  # on the Hugging Face hub
    max_length: ClassVar[int | None] = None  # the official cap, where the model's own limit is higher
    row_schema: ClassVar[Schema]
    default_scoring: ClassVar[Mapping[str, Any]] = {"code_backend": "difflib"}

    def download(self, name: str) -> Path | zipfile.Path:
        return download_dataset_file(self.repository, name)

    def data_files(self, task: str) -> Sequence[str]:
        """Names that the task's data may have. The first is the hub's."""
        return [f"{task}.jsonl"]

    def task_of(self, path: Path) -> str | None:
        """As in LongBench's scorer, the name ends at its first full stop. InfiniteBench's starts with preds_."""
        task = path.name.partition(".")[0].removeprefix("preds_")
        return task if task in self.tasks and rows_stem(path) else None

    def template_fields(self, task: str, row: Row, where: str) -> Mapping[str, str]:
        return row

    def generation_options(self, task: str, tokenizer: Any) -> dict[str, Any]:
        return {}

    def official_result(self, scores: Mapping[str, float | None]) -> dict[str, Any]:
        """result.json, from the rounded score of each column."""
        return {task: scores[task] for task in self.tasks if scores.get(task) is not None}

    def notes(self, study: Study) -> list[str]:
        tasks = study.provenance.get("tasks", {})
        notes = []
        if len(study.references) < len(self.tasks):
            notes.append(f"Means cover {len(study.references)} of {self.name}'s {len(self.tasks)} tasks.")
        if limited := [
            task for task, facts in tasks.items() if facts.get("limited") and not self.official_samples(task)
        ]:
            notes.append(
                f"Only the first samples ran, so scores do not compare with published ones: {', '.join(limited)}."
            )
        if truncated := sum(facts.get("truncated", 0) for facts in tasks.values()):
            notes.append(f"{truncated} prompts lost their middle to fit the length limit.")
        return notes

    def write_scores(self, summary: "Summary", experiment: Experiment, files: Mapping[str, Path]) -> None:
        cells = summary.cells[experiment.name]
        scores = ((column, cells[column.name].score) for column in summary.columns.detailed)
        result = self.official_result(
            {column.name: score and round(score, column.decimals) for column, score in scores}
        )
        for folder in {path.parent for path in files.values()}:
            write_json((folder.parent if experiment.compression else folder) / "result.json", result)
