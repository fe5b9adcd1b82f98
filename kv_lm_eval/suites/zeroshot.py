"""`kv-eval zeroshot`: any lm-eval task under many settings."""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Protocol, Reference, Scale, task_column
from kv_lm_eval.runs.study import Study
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import NonNegativeInt

DEFAULT_TASKS = "piqa,winogrande,hellaswag,arc_easy,arc_challenge,openbookqa"
_PLAIN_ACCURACY = ("piqa", "winogrande")  # papers give acc for these, and acc_norm wherever else it exists

# A document gives each metric a value and a weight. These turn their pooled ratio into lm-eval's aggregate.
RULER_MEAN = "ruler_mean"  # over the documents of one length
AGGREGATES: dict[str, Any] = {
    "mean": lambda ratio: ratio,
    RULER_MEAN: lambda ratio: ratio,
    "perplexity": lambda ratio: math.e**-ratio,
    "weighted_perplexity": lambda ratio: math.e**-ratio,
    "bits_per_byte": lambda ratio: -ratio / math.log(2),
}

# Names of metrics whose documents score from 0 to 1.
_SHARE = re.compile("acc|exact_match|^em$|^f1$")
_LONGBENCH_SHARE = re.compile("(qa_f1|rouge|classification|retrieval|count|code_sim)(_zh)?_score")

Metric = Mapping[str, Any]


def _scale(metric: Metric, of_task: Sequence[Metric]) -> Scale:
    """lm-eval declares no scales, so they go by name."""
    name, aggregate = metric["name"], metric["aggregate"]
    if aggregate in ("perplexity", "weighted_perplexity"):
        return Scale.UNKNOWN if name == "byte_perplexity" else Scale.PERPLEXITY  # per byte, 1 more is a ruin
    # LongBench's tasks repeat their metric as `score`, which elsewhere can be anything.
    names = [each["name"] for each in of_task] if name == "score" else [name]
    is_share = _SHARE.search(name) or any(map(_LONGBENCH_SHARE.fullmatch, names))
    return Scale.POINTS if aggregate == RULER_MEAN or (aggregate == "mean" and is_share) else Scale.UNKNOWN


def _metric_column(task: Column, place: int, metrics: Sequence[Metric]) -> Column:
    metric = metrics[place]
    aggregate, scale = AGGREGATES.get(metric["aggregate"], AGGREGATES["mean"]), _scale(metric, metrics)
    factor, decimals = (100, 2) if scale is Scale.POINTS else (1, 4)
    return Column(
        " ".join([task.name, metric["name"], *{metric["filter"]} - {"none"}]),
        task.samples,
        statistic=lambda means: factor * aggregate(means[..., 2 * place] / means[..., 2 * place + 1]),
        decimals=decimals,
        lower_is_better=metric["lower_is_better"],
        per_sample=metric["aggregate"] in AGGREGATES,
        scale=scale,
    )


def _mean_of(name: str, parts: Sequence[Column], weight: float = 1) -> Column:
    first = parts[0]
    return Column(
        name, parts=tuple(parts), weight=weight, decimals=first.decimals, lower_is_better=first.lower_is_better
    )


def _joins_the_mean(column: Column) -> bool:
    return all(leaf.scale is Scale.POINTS and not leaf.lower_is_better for leaf in column.leaves())


class ZeroShot(Benchmark):
    name = "zeroshot"

    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> list[float]:
        return output["metrics"]

    def answer(self, output: Any) -> Any:
        """The likeliest choice, or the replies. Of one continuation: whether greedy decoding gives it."""
        match output["answer"]:
            case [[_, bool(is_greedy)]]:
                return is_greedy
            case [float(), *_]:  # a rolling likelihood
                return None
        return output["answer"]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        detailed, groups = [], dict[str, list[Column]]()
        for task, documents in references.items():
            metrics, (group, by_size) = documents[0]["metrics"], documents[0]["group"]
            whole = task_column(task, documents)
            columns = [_metric_column(whole, place, metrics) for place in range(len(metrics))]
            detailed += columns
            names = [metric["name"] for metric in metrics]
            main = names.index("acc_norm") if "acc_norm" in names and task not in _PLAIN_ACCURACY else 0
            groups.setdefault(group, []).append(_mean_of(group, [columns[main]], len(documents) if by_size else 1))
        summary = [_mean_of(name, parts) for name, parts in groups.items()]
        if averaged := list(filter(_joins_the_mean, summary)):
            mean = _mean_of("Mean", averaged)
            return Columns(detailed, [*summary, mean], mean)
        return Columns(detailed, summary, summary[0])

    def notes(self, study: Study) -> list[str]:
        columns = self.columns(study.references)
        judged = {columns.headline.name, *(part.name for part in columns.headline.parts)}
        others = [column.name for column in columns.summary if column.name not in judged]
        return [f"{columns.headline.name} and the verdict leave out {', '.join(others)}."] if others else []


ZEROSHOT = ZeroShot()


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.suites.session import Session

    session = Session(options)
    from kv_lm_eval.suites.evaluator import Evaluator

    shown = {"shots": "default" if options.num_fewshot is None else options.num_fewshot, "question": "seen"}
    departures = {"chat_template": True} if options.apply_chat_template else {}
    session.run(Protocol(ZEROSHOT, shown, departures, {}), Evaluator(session).tasks())


def command(parser: argparse.ArgumentParser) -> None:
    """Run lm-eval tasks, zero-shot or few-shot, with one prefill for all settings."""
    add = parser.add_argument
    shared.add_sweep_options(parser, output_dir="results/zeroshot")
    add(
        "--tasks", type=shared.listed(), default=DEFAULT_TASKS, help=f"tasks, groups or tags (default: {DEFAULT_TASKS})"
    )
    add("--num_fewshot", type=shared.typed(NonNegativeInt), help="default: each task's own")
    add("--apply_chat_template", action="store_true")
    add("--include_path", type=Path, help="a folder of your own task files")
    add(
        "--data_dir",
        type=Path,
        help="a folder with a folder per data set's hub id, as in baber/piqa (default: the hub)",
    )
    parser.set_defaults(run=_run)
