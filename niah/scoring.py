"""Word recall, ROUGE-1 beside it, and the grid of lengths and depths."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Reference, Scale, task_column
from kv_lm_eval.runs.files import write_jsonl
from kv_lm_eval.runs.study import Study

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by character


class Place(NamedTuple):
    """A cell of the grid. Its text is the task's name."""

    needle: str
    length: int
    depth: float

    @classmethod
    def of(cls, task: str) -> "Place":
        needle, length, depth = re.split("[@ ]", task.removesuffix("%"))
        return cls(needle, int(length), float(depth))

    def __str__(self) -> str:
        return f"{self.needle}@{self.length} {str(float(self.depth)).removesuffix('.0')}%"


def words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _rouge(means: Any) -> Any:
    return 100 * means[..., 1]


class Niah(Benchmark):
    name = "niah"
    metric_version = 2

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> list[float]:
        from rouge_score.rouge_scorer import RougeScorer

        wanted = words(reference["answer"])
        # Against the whole needle, echoing the question would beat the answer. Precision would favour a short guess.
        rouge = RougeScorer(["rouge1"], use_stemmer=True).score(reference["answer"], output)
        return [len(wanted & words(output)) / len(wanted), rouge["rouge1"].recall]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        """Averages pool their samples, so that one trial per cell still gives them an interval."""
        places = sorted(map(Place.of, references))
        cells = {place: task_column(str(place), references[str(place)]) for place in places}
        pooled = [
            Column(f"{needle}@{length}", tuple(sample for place in own for sample in cells[place].samples))
            for (needle, length), own in groupby(places, lambda place: place[:2])
        ]
        recall = Column("Recall", parts=tuple(pooled))
        rouge = Column("ROUGE-1", parts=tuple(replace(each, statistic=_rouge, scale=Scale.POINTS) for each in pooled))
        return Columns(list(cells.values()), [*pooled, recall, rouge], recall)

    def notes(self, study: Study) -> list[str]:
        return [
            f"Haystack: {label}." for label in sorted({task["haystack"] for task in study.provenance["tasks"].values()})
        ]

    def export(self, summary: "Summary", output_dir: Path) -> None:
        study = summary.study
        for experiment in study.experiments:
            rows = (
                {"context_length": Place.of(task).length, **study.references[task][index]}
                | {"model_response": outcome.output, "recall": outcome.score[0], "rouge1": outcome.score[1]}
                for (task, index), outcome in experiment.outcomes.items()
            )
            write_jsonl(output_dir / "pred_niah" / f"{experiment.name}.jsonl", rows)

    def plot(self, summary: "Summary", stem: Path) -> None:
        from niah.heatmaps import draw_heatmaps

        draw_heatmaps(summary, stem)


NIAH = Niah()
