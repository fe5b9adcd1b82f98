"""`kv-eval efficiency`: each setting's speed and memory, timed alone."""

import argparse
import logging
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from kv_lm_eval.runs.benchmark import Benchmark, Columns, Protocol, Reference, task_column
from kv_lm_eval.runs.prompts import Keep, Prompt, Task
from kv_lm_eval.runs.study import Study
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import Bound, NonNegativeInt, PositiveInt

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.runs.statistics import Summary

logger = logging.getLogger(__name__)


class Efficiency(Benchmark):
    name = "efficiency"
    paired = False

    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> float:
        """Whether the cell ran. Its figures go to the table as they are."""
        return float("status" not in output)

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        return Columns([], [], task_column(*next(iter(references.items()))))

    def notes(self, study: Study) -> list[str]:
        machine = next(iter(study.provenance["tasks"].values()))["options"]["hardware"]
        return ["Hardware: " + ", ".join(f"{name} {value}" for name, value in machine.items() if value) + "."]

    def table(self, summary: "Summary") -> list[dict[str, Any]]:
        rows = []
        for task, [shape] in sorted(summary.study.references.items(), key=lambda item: list(item[1][0].values())):
            for experiment in summary.study.experiments:
                figures = (
                    dict(outcome.output) if (outcome := experiment.outcomes.get((task, 0))) else {"status": "missing"}
                )
                rows.append({"setting": experiment.label, **shape, "flags": figures.pop("status", ""), **figures})
        return rows


EFFICIENCY = Efficiency()


def _time(
    engine: "Engine", prompts: Sequence[Prompt], settings: Sequence["Setting"], keep: Keep, hardware: Any, **counts: int
) -> None:
    from kv_lm_eval.suites.measuring import measure

    for index, prompt in enumerate(prompts):
        for column, setting in enumerate(settings):
            logger.info("Timing %s at length %d, batch %d.", setting, *prompt.reference.values())
            figures = measure(engine, setting, **prompt.reference, **counts)
            keep(index, column, {"output": figures, "cache": None, "failed": "status" in figures})


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.suites.session import Session

    session = Session(options)
    from kv_lm_eval.suites.measuring import Stock, hardware

    session.settings.append(Setting(Stock()))
    session.extend(max(options.context_lengths) + options.max_new_tokens, one_batch=True)
    warmup, trials = (shared.limited(options, count) for count in (options.num_warmup, options.num_trials))
    counts = {"new_tokens": options.max_new_tokens, "warmup": warmup, "trials": trials}
    # These change no other result, but they do change timings.
    chosen = {name: getattr(options, name) for name in ("kernels", "fuse") if getattr(options, name) != "auto"}
    conditions = counts | {"hardware": hardware(session.engine) | chosen}
    shapes = [{"length": length, "batch": batch} for length in options.context_lengths for batch in options.batch_sizes]
    names = ["{length}x{batch}".format(**shape) for shape in shapes]
    tasks = [
        Task(name, [Prompt(array("I"), 0, shape, identity=name)], conditions, work=_time)
        for name, shape in zip(names, shapes, strict=True)
    ]
    session.run(Protocol(EFFICIENCY, counts, {}, {}), tasks)


def command(parser: argparse.ArgumentParser) -> None:
    """Time each setting alone, beside stock transformers: decoding, first token, prefill and memory."""
    add, at_least_two = parser.add_argument, Annotated[int, Bound(lambda number: number > 1, "at least 2")]
    shared.add_sweep_options(parser, output_dir="results/efficiency")
    add("--context_lengths", type=shared.listed(at_least_two), default="2048,4096", metavar="N,...")
    add("--batch_sizes", type=shared.listed(PositiveInt), default="1,4,8,16", metavar="N,...")
    add("--max_new_tokens", type=shared.typed(at_least_two), default=64, help="default: 64")
    add("--num_warmup", type=shared.typed(NonNegativeInt), default=5, help="default: 5; --limit caps it")
    add("--num_trials", type=shared.typed(PositiveInt), default=20, help="default: 20; --limit caps it")
    parser.set_defaults(run=_run)
