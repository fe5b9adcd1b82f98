"""Word recall, ROUGE-1 beside it, and the grid of lengths and depths."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Reference
from kv_lm_eval.runs.files import write_jsonl
from kv_lm_eval.runs.study import Study

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by character


def task_name(needle: str, length: int) -> str:
    return f"{needle}@{length}"


def needle_and_length(task: str) -> tuple[str, int]:
    needle, _, length = task.partition("@")
    return needle, int(length)


def cell_name(task: str, depth: float) -> str:
    return f"{task} {depth:g}%"


def words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _rouge(means: Any) -> Any:
    return 100 * means[..., 1]


class Niah(Benchmark):
    name = "niah"

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> list[float]:
        from rouge_score.rouge_scorer import RougeScorer

        wanted = words(reference["answer"])
        rouge = RougeScorer(["rouge1"], use_stemmer=True).score(
            reference["needle"], reference["answer_prefix"] + output
        )
        return [len(wanted & words(output)) / len(wanted), rouge["rouge1"].fmeasure]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        """Averages pool their samples, so that one trial per cell still gives them an interval."""
        cells, tasks = [], {}
        for task in sorted(references, key=needle_and_length):
            samples = tuple((task, index) for index in range(len(references[task])))
            tasks[task] = Column(task, samples)
            for depth in sorted({reference["depth"] for reference in references[task]}):
                own = tuple(sample for sample in samples if references[task][sample[1]]["depth"] == depth)
                cells.append(Column(cell_name(task, depth), own))
        recall = Column("Recall", parts=tuple(tasks.values()))
        rouge = Column(
            "ROUGE-1", parts=tuple(Column(task, each.samples, statistic=_rouge) for task, each in tasks.items())
        )
        return Columns(cells, [*tasks.values(), recall, rouge], recall)

    def notes(self, study: Study) -> list[str]:
        return [
            f"Haystack: {label}." for label in sorted({task["haystack"] for task in study.provenance["tasks"].values()})
        ]

    def export(self, summary: "Summary", output_dir: Path) -> None:
        study = summary.study
        for experiment in study.experiments:
            rows = (
                {"context_length": needle_and_length(task)[1], **study.references[task][index]}
                | {"model_response": outcome.output, "recall": outcome.score[0], "rouge1": outcome.score[1]}
                for (task, index), outcome in experiment.outcomes.items()
            )
            write_jsonl(output_dir / "pred_niah" / f"{experiment.name}.jsonl", rows)

    def plot(self, summary: "Summary", stem: Path) -> None:
        from niah.heatmaps import draw_heatmaps

        draw_heatmaps(summary, stem)


NIAH = Niah()
