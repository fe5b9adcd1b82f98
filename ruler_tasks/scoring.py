"""RULER's metrics, averages, summary.csv and plot."""

import re
from collections.abc import Mapping, Sequence
from itertools import cycle, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kv_lm_eval.runs.benchmark import Column, Columns, Reference, task_column
from kv_lm_eval.runs.files import Row, Schema, write_text
from kv_lm_eval.runs.predictions import FileBenchmark
from kv_lm_eval.runs.rows import rows_stem
from kv_lm_eval.runs.study import Experiment, Study
from ruler_tasks.generators import GENERATORS

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary

LENGTHS = [4096 * 2**doubling for doubling in range(6)]
THRESHOLD = 85.6  # Llama-2-7B-chat at 4K
_KEPT_INPUT = 400  # characters: whole inputs would take hundreds of gigabytes in a sweep


def task_name(task: str, length: int) -> str:
    return f"{task}@{length}"


def task_and_length(name: str) -> tuple[str, int]:
    task, _, length = name.partition("@")
    return task, int(length)


def length_label(length: int) -> str:
    return "unknown length" if not length else f"{length // 1024}K" if length % 1024 == 0 else str(length)


def _cleaned(prediction: str) -> str:
    return re.sub("[\x00-\x1f]", "\n", prediction.strip()).strip()


def effective_length(scores: Mapping[int, float]) -> str:
    """The longest length that passes, as do all shorter ones."""
    passed = list(takewhile(lambda length: round(scores[length], 1) >= THRESHOLD, sorted(scores)))
    if not passed:
        return f"<{length_label(min(scores))}"
    return length_label(passed[-1]) if len(passed) < len(scores) else f">={length_label(passed[-1])}"


def _lengths(tasks: Mapping[str, Any]) -> list[int]:
    return sorted({task_and_length(name)[1] for name in tasks})


class Ruler(FileBenchmark):
    name = "ruler"
    prediction_folder = "pred_ruler"
    prediction_schema: ClassVar[Schema] = {"pred": str, "outputs": list[str]}
    prediction_aliases: ClassVar[Mapping[str, str]] = {"outputs": "answers"}  # KVCache-Factory's

    def official_samples(self, task: str) -> int:
        return 500

    def prediction_file(self, task: str) -> str:
        return "{1}/{0}.jsonl".format(*task_and_length(task))

    def task_of(self, path: Path) -> str | None:
        """NVIDIA's chunks are <task>-0.jsonl, <task>-1.jsonl and so on."""
        task = re.sub(r"-\d+$", "", rows_stem(path) or "")
        return task if task in GENERATORS else None

    def checked_prediction(self, row: Row, where: str) -> Row:
        single = {"outputs": [row["output"]]} if "output" in row else {}
        return super().checked_prediction(single | row, where)

    def references(self, task: str, rows: Sequence[tuple[str, Row]], predicted: bool) -> list[Reference]:
        return [
            {"index": row.get("index"), "input": str(row.get("input", ""))[-_KEPT_INPUT:], "outputs": row["outputs"]}
            | {"others": {}, "truncation": -1, "length": row.get("length")}
            for _, row in rows
        ]

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> float:
        found = [answer.lower() in _cleaned(output).lower() for answer in reference["outputs"]]
        return float(any(found)) if task.startswith("qa_") else sum(found) / len(found)

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        tasks, lengths = {}, _lengths(references)
        for length in lengths:
            names = (task_name(task, length) for task in GENERATORS)
            tasks[length] = tuple(task_column(name, references[name]) for name in names if name in references)

        def over_lengths(name: str, weights: Sequence[int]) -> Column:
            weighted = zip(lengths, weights, strict=True)
            return Column(name, parts=tuple(Column(length_label(at), parts=tasks[at], weight=w) for at, w in weighted))

        mean, ranks = over_lengths("Avg", [1] * len(lengths)), range(1, len(lengths) + 1)
        weighted = [over_lengths("wAvg (inc)", ranks), over_lengths("wAvg (dec)", ranks[::-1])]
        return Columns([column for length in lengths for column in tasks[length]], [*mean.parts, mean, *weighted], mean)

    def remarks(self, scores: Mapping[str, float | None], study: Study) -> dict[str, Any]:
        lengths = _lengths(study.references)
        if any(scores.get(task_name(task, length)) is None for task in GENERATORS for length in lengths):
            return {"effective length": None}
        return {"effective length": effective_length({length: scores[length_label(length)] or 0 for length in lengths})}

    def notes(self, study: Study) -> list[str]:
        notes, lengths = [], _lengths(study.references)
        if len(study.references) < len(GENERATORS) * len(lengths):
            notes.append("Not all 13 tasks ran at every length, so there is no effective length.")
        if lengths != LENGTHS:
            notes.append("Averages cover the lengths that ran; published ones cover 4K to 128K.")
        tasks = study.provenance.get("tasks", {}).values()
        if substitutes := sorted({text for facts in tasks for text in facts.get("substitutes", [])}):
            notes.append(f"Not official: {'; '.join(substitutes)}.")
        return notes

    def write_scores(self, summary: "Summary", experiment: Experiment, files: Mapping[str, Path]) -> None:
        for folder in {path.parent for path in files.values()}:
            names = [
                column.name
                for column in summary.columns.detailed
                if column.name in files and files[column.name].parent == folder
            ]
            tasks = [task_and_length(name)[0] for name in names]
            outputs = [
                [each.output for (task, _), each in experiment.outcomes.items() if task == name] for name in names
            ]
            rows = [
                range(len(names) + 1),
                ["Tasks", *tasks],
                ["Score", *(round(summary.cells[experiment.name][name].score or 0.0, 2) for name in names)],
                ["Nulls", *(f"{sum(not _cleaned(text) for text in texts)}/{len(texts)}" for texts in outputs)],
            ]
            path = folder / ("summary.csv" if tasks[1:] else f"summary-{tasks[0]}.csv")
            write_text(path, "".join(",".join(map(str, row)) + "\n" for row in rows))

    def plot(self, summary: "Summary", stem: Path) -> None:
        from kv_lm_eval.report.plots import MARKERS, panels, title_of
        from kv_lm_eval.report.tables import printable

        lengths = _lengths(summary.study.references)
        labels = [length_label(length) for length in lengths]
        with panels(stem.with_name(f"{stem.name}_by_length.png"), title_of(summary), 1) as (axes,):
            for experiment, marker in zip(summary.study.experiments, cycle(MARKERS)):
                style = {"color": "black", "linestyle": "--", "zorder": 3} if experiment.method == "dense" else {}
                scores = [summary.cells[experiment.name][label].score for label in labels]
                axes.plot(range(len(labels)), scores, marker=marker, label=printable(experiment.label), **style)
            axes.axhline(THRESHOLD, color="grey", linestyle=":", linewidth=1, label=f"threshold, {THRESHOLD}")
            axes.set(xticks=range(len(labels)), xticklabels=labels, xlabel="length", ylabel="score", ylim=(-3, 103))
            axes.grid(alpha=0.25)


RULER = Ruler()
