"""Scores, paired differences from dense, and the highest ratio within a tolerance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from kv_lm_eval.runs.benchmark import Column, Columns
from kv_lm_eval.runs.study import BASELINES, Experiment, Outcome, Study

RESAMPLES = 2000
_FEW_SAMPLES = 30


@dataclass(frozen=True)
class Cell:
    score: float | None
    samples: int
    expected: int  # samples in the study
    difference: float | None = None  # from dense, on the samples that both have
    interval: tuple[float, float] | None = None  # 95%, of the difference
    identical: float | None = None  # the share of those samples whose output equals dense's
    kept_fraction: float | None = None
    bytes: float | None = None  # per sample
    size: float | None = None  # bytes over dense's; the kept fraction, where the reader's bytes are unknown
    shrunk: float | None = None


@dataclass(frozen=True)
class Summary:
    study: Study
    columns: Columns
    cells: dict[str, dict[str, Cell]]  # by experiment and column name

    def headline(self, experiment: Experiment) -> Cell:
        return self.cells[experiment.name][self.columns.headline.name]

    def unofficial_counts(self) -> list[str]:
        """Tasks with more or fewer samples than the benchmark has."""
        counts = (
            (task, len(rows), self.study.benchmark.official_samples(task))
            for task, rows in self.study.references.items()
        )
        return [f"{task} {count}/{official}" for task, count, official in counts if official not in (None, count)]

    def notes(self) -> list[str]:
        notes = self.study.benchmark.notes(self.study)
        if unofficial := self.unofficial_counts():
            listed = ", ".join(unofficial[:6]) + ", ..." * bool(unofficial[6:])
            notes.append(
                f"Sample counts are not the official ones, so scores do not compare with published ones: {listed}."
            )
        if any(experiment.setting.get("online") for experiment in self.study.experiments):
            notes.append(
                "An online setting's cache is measured at a sample's end, with the tokens fed after the context."
            )
        counts = [len(leaf.samples) for leaf in _leaves(self.columns.headline) if leaf.samples]
        headlines = (self.headline(experiment) for experiment in self.study.experiments)
        if self.by_method() and any(cell.interval for cell in headlines) and min(counts, default=0) < _FEW_SAMPLES:
            notes.append(f"With fewer than {_FEW_SAMPLES} samples in a group, bootstrap intervals are too narrow.")
        return notes

    def remarks(self, experiment: Experiment) -> dict[str, Any]:
        scores = {name: cell.score for name, cell in self.cells[experiment.name].items()}
        return self.study.benchmark.remarks(scores, self.study)

    def flags(self, experiment: Experiment) -> str:
        """What is wrong with a row, or nothing."""
        return self._flags[experiment.name]

    @cached_property
    def _flags(self) -> dict[str, str]:
        return {experiment.name: self._faults(experiment) for experiment in self.study.experiments}

    def _faults(self, experiment: Experiment) -> str:
        done = dict.fromkeys(self.study.references, 0)
        for task, _ in experiment.outcomes:
            done[task] += 1
        total = {task: len(references) for task, references in self.study.references.items()}
        missing = [task for task, count in done.items() if not count]
        partial = [f"{task} {count}/{total[task]}" for task, count in done.items() if 0 < count < total[task]]
        unfinished = sum(outcome.unfinished for outcome in experiment.outcomes.values())
        computed = any(outcome.cache and outcome.cache.get("computed") for outcome in experiment.outcomes.values())
        found = {
            "bytes": "computed" * computed,
            "missing": ", ".join(missing),
            "partial": ", ".join(partial),
            "unfinished thinking": unfinished,
            "cut to fit the reader": experiment.compression.get("truncated"),
        }
        return "; ".join(f"{name}: {value}" for name, value in found.items() if value)

    def by_method(self) -> dict[str, list[Experiment]]:
        """Compressed settings that differ only in size, mildest first."""
        families: dict[str, list[Experiment]] = {}
        for experiment in self.study.experiments:
            if experiment.method not in ("", *BASELINES) and self.headline(experiment).kept_fraction is not None:
                family = " ".join([experiment.method, *experiment.parameters.split()[1:]])
                families.setdefault(family, []).append(experiment)
        for members in families.values():
            members.sort(key=lambda experiment: -(self.headline(experiment).size or 0))
        return families

    def most_compressed_within(self, experiments: Sequence[Experiment], tolerance: float) -> Experiment | None:
        """The last of `experiments` that is complete, and whose whole interval lies within the tolerance."""

        def passes(cell: Cell) -> bool:
            if cell.interval is None or cell.samples < cell.expected:
                return False
            return (
                cell.interval[1] if self.columns.headline.lower_is_better else -cell.interval[0]
            ) <= tolerance + 1e-9

        return next((each for each in reversed(experiments) if passes(self.headline(each))), None)


@lru_cache(maxsize=2)
def _resampling(count: int, stream: str) -> np.ndarray:
    """Each sample's weight in the mean, and then in each resample's. The same column always gets the same draws."""
    generator = np.random.default_rng([count, *stream.encode()])
    drawn = generator.integers(count, size=(RESAMPLES, count)) + count * np.arange(RESAMPLES)[:, None]
    drawn = np.bincount(drawn.ravel(), minlength=RESAMPLES * count).reshape(RESAMPLES, count)
    return np.vstack([np.ones(count), drawn]) / count


def _scores(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.array([outcome.score for outcome in outcomes], dtype=float).reshape(len(outcomes), -1)


@dataclass(frozen=True)
class _Leaf:
    """One experiment on the samples of one column without parts."""

    score: float | None
    differences: np.ndarray | None  # the observed one, then one per resample; NaN where there is no interval
    counts: np.ndarray  # see _cell


def _leaf(column: Column, experiment: Experiment, dense: Experiment | None) -> _Leaf:
    own = [experiment.outcomes[sample] for sample in column.samples if sample in experiment.outcomes]
    baseline = dense.outcomes if dense else {}
    paired = [sample for sample in column.samples if sample in experiment.outcomes and sample in baseline]
    differences = None
    if paired:
        ours, theirs = (
            _scores([outcomes[sample] for sample in paired]) for outcomes in (experiment.outcomes, baseline)
        )
        weights = _resampling(len(paired), str(paired[0]))
        differences = column.statistic(weights @ ours) - column.statistic(weights @ theirs)
        if len(paired) < 2 or not column.resampled:
            differences[1:] = np.nan
    identical = sum(experiment.outcomes[sample].output == baseline[sample].output for sample in paired)
    caches = [outcome.cache for outcome in own if outcome.cache]
    sizes = [sum(cache[name] for cache in caches) for name in ("kept", "seen", "bytes", "dense_bytes", "shrunk")]
    score = float(column.statistic(_scores(own).sum(0) / len(own))) if own else np.nan
    counts = np.array([len(own), len(column.samples), len(paired), identical, len(caches), *sizes])
    return _Leaf(score if np.isfinite(score) else None, differences, counts)


def _leaves(column: Column) -> Iterator[Column]:
    if not column.parts:
        yield column
    for part in column.parts:
        yield from _leaves(part)


def _combine(column: Column, value: Callable[[Column], Any]) -> Any:
    if not column.parts:
        return value(column)
    present = [(part.weight, result) for part in column.parts if (result := _combine(part, value)) is not None]
    return (
        sum(weight * result for weight, result in present) / sum(weight for weight, _ in present) if present else None
    )


def _cell(column: Column, leaves: dict[int, _Leaf], has_answers: bool) -> Cell:
    counts = sum((leaves[id(leaf)].counts for leaf in _leaves(column)), np.zeros(10)).tolist()
    samples, expected, paired, identical, measured, kept, seen, held, dense_bytes, shrunk = counts
    if column.only_whole and samples < expected:
        return Cell(None, int(samples), int(expected))
    differences = _combine(column, lambda leaf: leaves[id(leaf)].differences)
    interval = None
    if differences is not None and np.isfinite(differences).all():
        low, high = np.percentile(differences[1:], [2.5, 97.5]).tolist()
        interval = low, high
    return Cell(
        score=_combine(column, lambda leaf: leaves[id(leaf)].score),
        samples=int(samples),
        expected=int(expected),
        difference=None if differences is None or not np.isfinite(differences[0]) else float(differences[0]),
        interval=interval,
        identical=identical / paired if paired and has_answers else None,
        kept_fraction=kept / seen if seen else None,
        bytes=held / measured if measured and (dense_bytes or not seen) else None,
        size=held / dense_bytes if dense_bytes else kept / seen if seen else None,
        shrunk=shrunk / measured if measured else None,
    )


@np.errstate(divide="ignore", invalid="ignore")  # a metric that no sample has is blank
def summarise(study: Study) -> Summary:
    """Intervals are a paired percentile bootstrap, resampled within each column that has no parts."""
    columns, dense = study.benchmark.columns(study.references), study.dense
    shown = [*columns.detailed, *columns.summary, columns.headline]
    leaves: dict[str, dict[int, _Leaf]] = {experiment.name: {} for experiment in study.experiments}
    for key, leaf in {id(leaf): leaf for column in shown for leaf in _leaves(column)}.items():
        for experiment in study.experiments:
            leaves[experiment.name][key] = _leaf(leaf, experiment, dense)
    cells = {
        name: {column.name: _cell(column, own, study.benchmark.has_answers) for column in shown}
        for name, own in leaves.items()
    }
    return Summary(study, columns, cells)
