"""`eval.py --view`: two figures, and a listing of predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.report.plots import Point, draw_lines, panels
from kv_lm_eval.report.tables import printable
from kv_lm_eval.runs.files import file_name
from kv_lm_eval.runs.prediction_folders import PredictionFolder
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import Experiment
from longbench.v1 import MULTI, SINGLE

_ENGLISH_QA = ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique")


def _path(stem: Path, summary: Summary, summaries: Sequence[Summary]) -> Path:
    """Readers and benchmarks never share a figure."""
    study = summary.study
    own = f"_{study.benchmark.name}_{file_name(study.name)}" * (len(summaries) > 1)
    return stem.with_name(f"{stem.name}{own}.pdf")


def _labels(families: dict[Any, list[str]]) -> dict[Any, str]:
    """Each family's method, and only those of its words that tell it from another family of that method."""
    labels = {}
    for key, (method, *words) in families.items():
        rivals = [other for other in families.values() if other[0] == method]
        labels[key] = " ".join([method, *(word for word in words if not all(word in other for other in rivals))])
    return labels


def _words(experiment: Experiment) -> list[str]:
    return [
        experiment.method if experiment.compression else f"{experiment.method} (KV)",
        *experiment.parameters.split()[1:],
    ]


def _policy(experiment: Experiment) -> str | None:
    return experiment.compression.get("budget", {}).get("budget_policy")


def different_ratio(summaries: Sequence[Summary], _: object, folder: Path) -> None:
    summaries = [summary for summary in summaries if summary.by_method()]
    if not summaries:
        raise UsageError("No experiment has a measured kept fraction to draw. Run pred.py with a method first.")
    for summary in summaries:
        names = [column.name for column in summary.columns.detailed]
        shown = [name for task in _ENGLISH_QA for name in (task, f"{task}_avg") if name in names]
        shown = shown or [name for name in names if name.endswith("_avg")] or names
        for policy in sorted(filter(None, set(map(_policy, summary.study.experiments)))) or ["chunk"]:
            families = {name: own for name, own in summary.by_method().items() if _policy(own[0]) in (policy, None)}
            labels = _labels({name: _words(own[0]) for name, own in families.items()})
            path = _path(folder / "dif_ratio" / policy / "dif_ratio_detailed", summary, summaries)
            with panels(path, f"Reader: {summary.study.model}", len(shown), size=(3.2, 2.6)) as axes:
                for each, column in zip(axes, shown, strict=True):
                    lines = {
                        labels[name]: [Point.of(summary, one, column, "kept_fraction") for one in own]
                        for name, own in families.items()
                    }
                    draw_lines(each, summary, column, lines, baseline="original", bars=False)
                    each.set(xlabel="measured kept fraction", ylabel="score", xlim=(0, None))


def different_compressor(summaries: Sequence[Summary], _: object, folder: Path) -> None:
    def sized(summary: Summary) -> list[Experiment]:
        return [each for each in summary.study.experiments if each.compression.get("made_with", {}).get("size")]

    summaries = list(filter(sized, summaries))
    if not summaries:
        raise UsageError("No experiment has a compressor's size to draw. Run pred.py on compressed files first.")
    for summary in summaries:
        names = [column.name for column in summary.columns.summary]
        shown = [name for name in (SINGLE, MULTI) if name in names] or [summary.columns.headline.name]
        families: dict[tuple[str, ...], list[Experiment]] = {}
        for each in sorted(sized(summary), key=lambda each: each.compression["made_with"]["size"]):
            words = [each.method, *each.compression["parameters"], *each.compression["kv"].split()]
            families.setdefault(tuple(words), []).append(each)
        labels = _labels({words: list(words) for words in families})
        sizes = sorted({each.compression["made_with"]["size"] for each in sized(summary)})
        path = _path(folder / "compressor_comparison", summary, summaries)
        with panels(path, f"Reader: {summary.study.model}", len(shown), size=(3.6, 2.8)) as axes:
            for panel, column in zip(axes, shown, strict=True):
                lines = {
                    labels[words]: [
                        Point(each.compression["made_with"]["size"], summary.cells[each.name][column]) for each in own
                    ]
                    for words, own in families.items()
                }
                draw_lines(panel, summary, column, lines, baseline="original", bars=False)
                panel.set(xscale="log", xlabel="compressor's parameters", ylabel="score")
                panel.set_xticks(
                    sizes, [f"{size / 1e9:.2g}B" if size >= 4e8 else f"{size / 1e6:.3g}M" for size in sizes]
                )
                panel.minorticks_off()


def predictions(summaries: Sequence[Summary], folders: Sequence[PredictionFolder], _: object) -> None:
    by_name = {(folder.benchmark.name, folder.name): folder for folder in folders}
    for study in (summary.study for summary in summaries):
        for experiment in study.experiments:
            folder = by_name[study.benchmark.name, experiment.name]
            for task in folder.files:
                print(printable(f"\n{experiment.name}: {task}"))
                outcomes = [(at, each) for (own, at), each in experiment.outcomes.items() if own == task]
                for (at, outcome), (_, row) in zip(outcomes, folder.rows(task), strict=True):
                    listed = {
                        "id": next((row[name] for name in ("_id", "id") if row.get(name) is not None), at),
                        "question": row.get("input", row.get("question")),
                        "prediction": outcome.output,
                        "answers": row.get("answers", row.get("ground_truth", row.get("answer"))),
                        "score": round(100 * outcome.score, 2),
                    }
                    lines = (f"  {name:11}{value!r}" for name, value in listed.items() if value is not None)
                    print("\n".join(lines), end="\n\n")


VIEWS = {"different_ratio": different_ratio, "different_compressor": different_compressor, "pred": predictions}
