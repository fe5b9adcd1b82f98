"""`kv-eval zeroshot`: any lm-eval task under many settings."""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Protocol, Reference, task_column
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import NonNegativeInt

DEFAULT_TASKS = "piqa,winogrande,hellaswag,arc_easy,arc_challenge,openbookqa"
_PLAIN_ACCURACY = ("piqa", "winogrande")  # papers give acc for these, and acc_norm wherever else it exists

# A document gives each metric a value and a weight. These turn their pooled ratio into lm-eval's aggregate.
AGGREGATES: dict[str, Any] = {
    "mean": lambda ratio: ratio,
    "perplexity": lambda ratio: math.e**-ratio,
    "weighted_perplexity": lambda ratio: math.e**-ratio,
    "bits_per_byte": lambda ratio: -ratio / math.log(2),
}


def _is_percent(metric: Mapping[str, Any]) -> bool:
    return metric["aggregate"] == "mean" and bool(re.search("acc|exact_match|^em$", metric["name"]))


def _metric_column(task: Column, place: int, metric: Mapping[str, Any]) -> Column:
    aggregate, scale = AGGREGATES.get(metric["aggregate"], AGGREGATES["mean"]), 100 if _is_percent(metric) else 1
    return Column(
        " ".join([task.name, metric["name"], *{metric["filter"]} - {"none"}]),
        task.samples,
        statistic=lambda means: scale * aggregate(means[..., 2 * place] / means[..., 2 * place + 1]),
        decimals=2 if _is_percent(metric) else 4,
        lower_is_better=metric["lower_is_better"],
        resampled=metric["aggregate"] in AGGREGATES,
    )


class ZeroShot(Benchmark):
    name = "zeroshot"

    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> list[float]:
        return output["metrics"]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        detailed, groups, averaged = [], dict[str, list[Column]](), set[str]()
        for task, documents in references.items():
            metrics, (group, by_size) = documents[0]["metrics"], documents[0]["group"]
            columns = [_metric_column(task_column(task, documents), at, metric) for at, metric in enumerate(metrics)]
            detailed += columns
            names = [metric["name"] for metric in metrics]
            main = names.index("acc_norm") if "acc_norm" in names and task not in _PLAIN_ACCURACY else 0
            weight = len(documents) if by_size else 1
            part = Column(group, parts=(columns[main],), weight=weight, lower_is_better=columns[main].lower_is_better)
            groups.setdefault(group, []).append(part)
            averaged |= {group} if _is_percent(metrics[main]) else set()
        summary = [
            Column(name, parts=tuple(parts), lower_is_better=parts[0].lower_is_better) for name, parts in groups.items()
        ]
        if not averaged:
            return Columns(detailed, summary, summary[0])
        mean = Column("Mean", parts=tuple(column for column in summary if column.name in averaged))
        return Columns(detailed, [*summary, mean], mean)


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
