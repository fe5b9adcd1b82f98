"""Simulates paired scores whose true difference is known, and counts how often the reports' statistics hold.

It prints the table of docs/statistics.md. A case is a kind of score, a count of samples, a share of them that changes,
a direction of change, and a count of tasks.
"""

import argparse
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Reference, task_column
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.study import Experiment, Outcome, Study
from kv_lm_eval.suites.perplexity import PERPLEXITY

TOLERANCE = 1.0
COUNTS = (8, 16, 30, 60, 125, 250, 400, 500)
SHARES = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.3)
_TASK_SIZES = {1: [1.0], 4: [0.1, 0.2, 0.3, 0.4]}  # shares of the samples; tasks weigh the same anyway
_WINDOW_TOKENS = 512

# Each returns dense's scores from 0 to 1, and how far each would fall if it changed.
Draw = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


def _binary(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones(count), np.ones(count)


def _large_changes(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Like F1."""
    scores = random.random(count)
    return scores, scores * random.random(count)


def _small_changes(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Like ROUGE."""
    scores = random.beta(6, 12, count)
    return scores, scores * random.beta(1, 4, count)


def _rare_collapses(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Most changes are slight, and one in ten loses the whole score."""
    scores = random.beta(8, 2, count)
    return scores, scores * np.where(random.random(count) < 0.1, 1, 0.04 * random.random(count))


SCORES: dict[str, tuple[Draw, float]] = {  # with the mean fall
    "binary": (_binary, 1),
    "continuous, large changes": (_large_changes, 1 / 4),
    "continuous, small changes": (_small_changes, 1 / 15),
    "continuous, rare collapses": (_rare_collapses, 0.8 * (0.1 + 0.9 * 0.02)),
}


class _MeanOverTasks(Benchmark):
    name = "simulated"
    has_answers = False

    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> float:
        return output

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        tasks = tuple(task_column(task, rows) for task, rows in references.items())
        return Columns([], [], Column("All", parts=tasks))


Scores = dict[str, tuple[np.ndarray, np.ndarray]]  # by task: dense's, and the setting's


def _summary(benchmark: Benchmark, scores: Scores) -> Summary:
    experiments = [Experiment("dense", "dense"), Experiment("cut", "cut")]
    for task, both in scores.items():
        for experiment, own in zip(experiments, both, strict=True):
            experiment.outcomes |= {(task, at): Outcome(None, score=score) for at, score in enumerate(own.tolist())}
    references: dict[str, list[Reference]] = {task: [{}] * len(dense) for task, (dense, _) in scores.items()}
    return summarise(Study(benchmark, "simulated", "simulated", references=references, experiments=experiments))


@dataclass(frozen=True)
class Case:
    kind: str
    samples: int
    changed: float  # the chance that a sample changes
    falling: float  # the chance that a change is a loss
    tasks: int = 1

    benchmark = _MeanOverTasks()

    @property
    def loss(self) -> float:
        return 100 * self.changed * (2 * self.falling - 1) * SCORES[self.kind][1]

    @property
    def difference(self) -> float:
        return -self.loss

    def draw(self, random: np.random.Generator) -> Scores:
        scores = {}
        for task, share in enumerate(_TASK_SIZES[self.tasks]):
            count = max(2, round(share * self.samples))
            higher, fall = SCORES[self.kind][0](random, count)
            lower = higher - fall * (random.random(count) < self.changed)
            falls = random.random(count) < self.falling
            scores[str(task)] = np.where(falls, higher, lower), np.where(falls, lower, higher)
        return scores


@dataclass(frozen=True)
class PerplexityCase:
    """Dense's perplexity is 20. A changed window's loss rises by a log-normal amount, with some noise either way."""

    samples: int
    changed: float
    loss: float

    kind = "perplexity"
    benchmark = PERPLEXITY

    @property
    def difference(self) -> float:
        return self.loss

    def draw(self, random: np.random.Generator) -> Scores:
        dense = random.normal(math.log(20), 0.3, self.samples)
        mean_rise = math.log1p(self.loss / 20) / self.changed  # in nats per token
        rise = mean_rise * random.lognormal(-0.5, 1, self.samples)  # the factor's mean is 1
        rise += random.normal(0, 0.01, self.samples)
        ours = dense + rise * (random.random(self.samples) < self.changed)
        windows = np.full((2, self.samples, 6), float(_WINDOW_TOKENS))
        windows[..., 0] *= [dense, ours]
        return {"text": (windows[0], windows[1])}


class Rates(NamedTuple):
    covered: float  # the share of runs whose interval holds the true difference, or that claim none
    within: float  # the share of runs that say "within the tolerance"


def _random(case: Case | PerplexityCase) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(astuple(case)).encode()))


def simulate(case: Case | PerplexityCase, runs: int) -> Rates:
    random, covered, within = _random(case), 0, 0
    for _ in range(runs):
        summary = _summary(case.benchmark, case.draw(random))
        setting = summary.study.experiments[1]
        low, high = summary.headline(setting).interval or (-math.inf, math.inf)
        covered += low <= case.difference <= high
        within += summary.most_compressed_within([setting], TOLERANCE) is not None
    return Rates(covered / runs, within / runs)


def _bootstrap_width(statistic: Callable[[Any], Any], scores: Scores, random: np.random.Generator) -> float:
    """Of release 0.2.0's interval: a paired percentile bootstrap, with 2,000 resamples within each task."""
    differences = []
    for both in scores.values():
        count = len(both[0])
        weights = random.multinomial(count, np.full(count, 1 / count), 2000) / count
        dense, ours = (statistic(weights @ each.reshape(count, -1)) for each in both)
        differences.append(ours - dense)
    low, high = np.percentile(np.mean(differences, 0), [2.5, 97.5])
    return high - low


def width_over_bootstrap(case: Case | PerplexityCase, runs: int) -> float:
    """The ratio of the mean widths."""
    random, ours, bootstrap = _random(case), 0.0, 0.0
    for _ in range(runs):
        scores = case.draw(random)
        summary = _summary(case.benchmark, scores)
        interval = summary.headline(summary.study.experiments[1]).interval
        assert interval is not None
        ours += interval[1] - interval[0]
        bootstrap += _bootstrap_width(summary.columns.headline.statistic, scores, random)
    return ours / bootstrap


def just_beyond_tolerance(kind: str, samples: int, tasks: int) -> Iterator[Case]:
    """A true loss of 1.05 times the tolerance: from losses alone, and from losses and gains in 30% of samples."""
    net_share = 1.05 * TOLERANCE / 100 / SCORES[kind][1]
    yield Case(kind, samples, net_share, 1, tasks)
    yield Case(kind, samples, 0.3, (1 + net_share / 0.3) / 2, tasks)


def _cases(kind: str, tasks: int) -> Iterator[Case | PerplexityCase]:
    for samples in COUNTS:
        if kind == "perplexity":
            for changed, loss in itertools.product((0.1, 0.3, 1), (0, 1.05 * TOLERANCE, 5)):
                yield PerplexityCase(samples, changed, loss)
            continue
        yield from just_beyond_tolerance(kind, samples, tasks)
        for changed, falling in itertools.product(SHARES, (1, 0.5)):
            yield Case(kind, samples, changed, falling, tasks)


def _row(kind: str, tasks: int, runs: int) -> dict[str, Any]:
    rates = {case: simulate(case, runs) for case in _cases(kind, tasks)}
    wrong = [rate.within for case, rate in rates.items() if case.loss > TOLERANCE]
    tenth_changed = [case for case in rates if (case.samples, case.changed) == (500, 0.1)]
    widths = [width_over_bootstrap(case, max(1, runs // 10)) for case in tenth_changed]
    return {
        "Scores": kind,
        "Tasks": tasks,
        "Cases": len(rates),
        "Lowest coverage": f"{min(rate.covered for rate in rates.values()):.1%}",
        'Most often wrongly "within"': f"{max(wrong):.1%}",
        "Width over the bootstrap's": f"{max(widths):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="of each case (default: 1000)")
    runs = parser.parse_args().runs
    rows = [_row(kind, tasks, runs) for kind in SCORES for tasks in _TASK_SIZES]
    print(tabulate([*rows, _row("perplexity", 1, runs)], "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
