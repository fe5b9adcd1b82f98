"""One experiment's figures in one column: its score, its difference from dense, and what its cache held."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kv_lm_eval.runs.benchmark import Column, SampleId, Scale
from kv_lm_eval.runs.intervals import FULL_SCALE, Differences, interval_in_points, unbounded_interval
from kv_lm_eval.runs.study import BASELINES, Experiment, Outcome, Study

_ROUNDING = 1e-6  # in points
Cache = Mapping[str, Any]


@dataclass(frozen=True)
class Cell:
    score: float | None
    samples: int
    expected: int  # samples in the study
    pairs: int = 0  # samples that dense has too
    scale: Scale = Scale.UNKNOWN  # the column's, unless a score lies outside it
    difference: float | None = None  # from dense, on the pairs
    interval: tuple[float, float] | None = None  # 95%, of the difference
    identical: float | None = None  # the share of pairs whose answer equals dense's
    kept_fraction: float | None = None
    bytes: float | None = None  # per sample
    size: float | None = None  # bytes over dense's; the kept fraction, where the reader's bytes are unknown
    shrunk: float | None = None


class _Counts(NamedTuple):
    """Sums over samples."""

    samples: float = 0
    expected: float = 0
    pairs: float = 0
    answered: float = 0  # pairs that have an answer to compare
    identical: float = 0
    measured: float = 0  # samples that have a cache size
    kept: float = 0
    seen: float = 0
    bytes: float = 0
    dense_bytes: float = 0
    shrunk: float = 0


@dataclass(frozen=True)
class _Leaf:
    """One experiment on the samples of one column without parts."""

    counts: _Counts
    scale: Scale
    score: float | None = None
    difference: float | None = None
    by_sample: Differences | None = None  # None where there can be no interval
    as_dense: bool = False  # every pair was computed exactly as dense


def _scores(outcomes: Sequence[Outcome]) -> np.ndarray:
    """(samples, numbers per sample)"""
    return np.array([outcome.score for outcome in outcomes], dtype=float).reshape(len(outcomes), -1)


def _pooled(column: Column, scores: np.ndarray) -> float | None:
    value = float(column.statistic(scores.sum(0) / len(scores)))
    return value if np.isfinite(value) else None


def _in_points(column: Column, scores: np.ndarray) -> bool:
    values = column.statistic(scores)
    return not ((values < -_ROUNDING) | (values > FULL_SCALE + _ROUNDING)).any()


def _differences(column: Column, scale: Scale, ours: np.ndarray, theirs: np.ndarray, mean: float) -> Differences | None:
    """`mean` is the difference of the pooled scores."""
    if len(ours) < 2 or not column.per_sample:
        return None
    if scale is Scale.POINTS:
        both = np.stack([column.statistic(ours), column.statistic(theirs)])
        both = both[:, np.isfinite(both).all(0)]  # a metric may leave samples out
        values = both[0] - both[1]
        changed = int((np.abs(values) > _ROUNDING).sum())
        return Differences(values, changed, float(both.max())) if len(values) > 1 else None
    # The jackknife: a sample's part in a pooled score, such as perplexity, shows when it is left out.
    others = len(ours) - 1
    without = column.statistic((ours.sum(0) - ours) / others) - column.statistic((theirs.sum(0) - theirs) / others)
    values = mean + others * (without.mean() - without)
    changed = int((ours != theirs).any(1).sum())
    return Differences(values, changed) if np.isfinite(values).all() else None


def _left_whole(experiment: Experiment, cache: Cache | None) -> bool:
    """The setting's size gave its method nothing to do. A full cache alone is no proof: a method may rewrite it."""
    if not cache or experiment.compression or cache.get("computed") or cache["kept"] != cache["seen"]:
        return False
    budget = experiment.setting.get("budget")
    return experiment.setting.get("ratio") == 1 or (budget is not None and budget >= cache["seen"])


def _weighted_leaves(column: Column, leaves: Mapping[int, _Leaf], figure: str) -> list[tuple[float, _Leaf]]:
    """The leaves that have this figure, each with its weight in the column's mean."""
    if not column.parts:
        leaf = leaves[id(column)]
        return [] if getattr(leaf, figure) is None else [(1.0, leaf)]
    present = [(part.weight, own) for part in column.parts if (own := _weighted_leaves(part, leaves, figure))]
    total = sum(weight for weight, _ in present)
    return [(weight / total * share, leaf) for weight, own in present for share, leaf in own]


def _mean(column: Column, leaves: Mapping[int, _Leaf], figure: str) -> float | None:
    """Of the parts that have this figure. Dividing last keeps the mean of equal scores exact."""
    if not column.parts:
        return getattr(leaves[id(column)], figure)
    present = [(part.weight, value) for part in column.parts if (value := _mean(part, leaves, figure)) is not None]
    if not present:
        return None
    return sum(weight * value for weight, value in present) / sum(weight for weight, _ in present)


def _interval(paired: Sequence[tuple[float, _Leaf]], scale: Scale) -> tuple[float, float] | None:
    if not paired:
        return None
    groups = []
    for weight, leaf in paired:
        if leaf.as_dense:  # it adds no difference and no doubt
            continue
        if leaf.by_sample is None:
            return None
        groups.append((weight, leaf.by_sample))
    if not groups:
        return 0.0, 0.0
    return interval_in_points(groups) if scale is Scale.POINTS else unbounded_interval(groups)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _cell(column: Column, leaves: Mapping[int, _Leaf]) -> Cell:
    own = [leaves[id(leaf)] for leaf in column.leaves()]
    counts = _Counts(*map(sum, zip(*(leaf.counts for leaf in own), strict=True)))
    samples, expected, pairs = int(counts.samples), int(counts.expected), int(counts.pairs)
    if column.only_whole and samples < expected:
        return Cell(None, samples, expected, pairs)
    scales = {leaf.scale for leaf in own}
    scale = scales.pop() if len(scales) == 1 else Scale.UNKNOWN
    kept_fraction = _share(counts.kept, counts.seen)
    return Cell(
        score=_mean(column, leaves, "score"),
        samples=samples,
        expected=expected,
        pairs=pairs,
        scale=scale,
        difference=_mean(column, leaves, "difference"),
        interval=_interval(_weighted_leaves(column, leaves, "difference"), scale),
        identical=_share(counts.identical, counts.answered),
        kept_fraction=kept_fraction,
        bytes=_share(counts.bytes, counts.measured) if counts.dense_bytes or not counts.seen else None,
        size=counts.bytes / counts.dense_bytes if counts.dense_bytes else kept_fraction,
        shrunk=_share(counts.shrunk, counts.measured),
    )


@dataclass(frozen=True)
class Comparison:
    """Holds a study's experiments against its dense one."""

    study: Study

    @cached_property
    def online_ends(self) -> dict[SampleId, Cache]:
        """For each sample, the cache of the online setting that fed the most tokens."""
        ends: dict[SampleId, Cache] = {}
        for experiment in self.study.experiments:
            if experiment.setting.get("online") and not experiment.compression:
                for sample, outcome in experiment.outcomes.items():
                    if outcome.cache and outcome.cache["seen"] > ends.get(sample, {"seen": 0})["seen"]:
                        ends[sample] = outcome.cache
        return ends

    def caches(self, experiment: Experiment, samples: Sequence[SampleId]) -> Iterator[Cache]:
        """Online settings are measured at a sample's end. Beside one, the others gain the tokens fed until then."""
        ends = {} if experiment.setting.get("online") else self.online_ends
        for sample in samples:
            cache = experiment.outcomes[sample].cache
            if cache and sample in ends:
                entries = ends[sample]["seen"] - cache["seen"]
                size = ends[sample]["dense_bytes"] - cache["dense_bytes"]
                growth = {"kept": entries, "seen": entries, "bytes": size, "dense_bytes": size}
                yield {**cache, **{name: cache[name] + more for name, more in growth.items()}}
            elif cache:
                yield cache

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")  # a metric that no sample has is blank
    def cells(self, experiment: Experiment, columns: Sequence[Column]) -> dict[str, Cell]:
        distinct = {id(leaf): leaf for column in columns for leaf in column.leaves()}
        leaves = {key: self._leaf(leaf, experiment) for key, leaf in distinct.items()}
        return {column.name: _cell(column, leaves) for column in columns}

    @cached_property
    def _baseline(self) -> Mapping[SampleId, Outcome]:
        return self.study.dense.outcomes if self.study.dense else {}

    def _counts(self, column: Column, experiment: Experiment, done: list[SampleId], paired: list[SampleId]) -> _Counts:
        answer_in = self.study.benchmark.answer
        answered = identical = 0
        for sample in paired:
            if (answer := answer_in(experiment.outcomes[sample].output)) is not None:
                answered += 1
                identical += answer == answer_in(self._baseline[sample].output)
        caches = list(self.caches(experiment, done))
        sizes = [sum(cache[name] for cache in caches) for name in ("kept", "seen", "bytes", "dense_bytes", "shrunk")]
        return _Counts(len(done), len(column.samples), len(paired), answered, identical, len(caches), *sizes)

    def _leaf(self, column: Column, experiment: Experiment) -> _Leaf:
        outcomes, baseline = experiment.outcomes, self._baseline
        done = [sample for sample in column.samples if sample in outcomes]
        paired = [sample for sample in done if sample in baseline]
        counts, scale = self._counts(column, experiment, done, paired), column.known_scale
        if not done:
            return _Leaf(counts, scale)
        scores = _scores([outcomes[sample] for sample in done])
        score = _pooled(column, scores)
        if scale is Scale.POINTS and not _in_points(column, scores):
            scale = Scale.UNKNOWN
        if not paired:
            return _Leaf(counts, scale, score)

        ours = scores if len(paired) == len(done) else _scores([outcomes[sample] for sample in paired])
        theirs = _scores([baseline[sample] for sample in paired])
        if scale is Scale.POINTS and not _in_points(column, theirs):
            scale = Scale.UNKNOWN
        our_score, their_score = _pooled(column, ours), _pooled(column, theirs)
        if our_score is None or their_score is None:
            return _Leaf(counts, scale, score)
        difference = our_score - their_score
        as_dense = np.array_equal(ours, theirs) and (
            experiment.method in BASELINES or all(_left_whole(experiment, outcomes[each].cache) for each in paired)
        )
        return _Leaf(counts, scale, score, difference, _differences(column, scale, ours, theirs, difference), as_dense)
