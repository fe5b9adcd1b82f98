"""95% intervals of a weighted mean of paired differences. docs/statistics.md explains the method and tests it.

Each end is found as if one more sample had changed, as far as is plausible, in that end's direction. That keeps an
interval open where few samples changed, or none. The mean's distribution is then fitted by its first three moments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

FULL_SCALE = 100.0  # of a score in points
_NORMAL_QUANTILE = 1.959964  # at 97.5%
_MANY_CHANGES = 30  # enough to show how large scores and changes get
_MANY_SAMPLES = 400  # an outcome that none of so many samples shows moves their mean by less than a point
_SHARE_OF_LARGEST = 0.6  # chosen by simulation: less costs coverage, and more costs width


class Moments(NamedTuple):
    """Of an estimate's distribution. Those of independent estimates add."""

    mean: float
    variance: float
    third: float  # central moment

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Moments":
        """The third moment is that of a mean under random (Dirichlet) weights, which leans towards the long tail."""
        count, mean = len(values), float(values.mean())
        deviations = values - mean
        squares = deviations * deviations
        variance = float(squares.sum()) / (count * (count - 1))
        return cls(mean, variance, 2 * float(squares @ deviations) / count**3)


@dataclass(frozen=True)
class Differences:
    """One group of samples, such as a task: how each sample's score differs from dense's."""

    values: np.ndarray
    changed: int  # samples that do differ
    highest_score: float = FULL_SCALE  # of any of them, on either side; for scores in points

    @cached_property
    def moments(self) -> Moments:
        return Moments.of_mean(self.values)


Groups = Sequence[tuple[float, Differences]]  # each with its weight in the mean


def _end(groups: Groups, place: int, extra: float, deviations: float) -> float:
    """One end of the interval, with the `extra` sample in the group at `place`. `deviations` has that end's sign."""
    mean = variance = third = 0.0
    for at, (weight, group) in enumerate(groups):
        moments = Moments.of_mean(np.append(group.values, extra)) if at == place else group.moments
        mean += weight * moments.mean
        variance += weight**2 * moments.variance
        third += weight**3 * moments.third
    if not variance:
        return mean
    # Wilson and Hilferty's quantile of a gamma distribution with this skewness, over the normal one.
    skewness = math.copysign(1, deviations) * third / variance**1.5
    step = _NORMAL_QUANTILE / 6 - skewness / 36
    stretch = 2 * step * (3 + 3 * skewness * step + (skewness * step) ** 2) / _NORMAL_QUANTILE
    return mean + deviations * stretch * math.sqrt(variance)


def interval_in_points(groups: Groups) -> tuple[float, float]:
    """For scores from 0 to 100. The more the samples show, the smaller the extra one can be."""
    weights = np.array([weight for weight, _ in groups])
    counts = np.array([len(group.values) for _, group in groups])
    sample_weights = weights / counts
    if sum(group.changed for _, group in groups) < _MANY_CHANGES:
        extra = FULL_SCALE
    elif counts.sum() < _MANY_SAMPLES:
        extra = max(group.highest_score for _, group in groups)
    else:
        largest = max(float(np.abs(group.values).max()) for _, group in groups)
        typical_weight = np.average(sample_weights, weights=weights)  # it then counts as a typical sample would
        extra = _SHARE_OF_LARGEST * largest * float(typical_weight / sample_weights.max())
    place = int(sample_weights.argmax())
    low, high = _end(groups, place, -extra, -_NORMAL_QUANTILE), _end(groups, place, extra, _NORMAL_QUANTILE)
    observed = sum(weight * group.moments.mean for weight, group in groups)
    return max(-FULL_SCALE, min(low, observed)), min(FULL_SCALE, max(high, observed))


def unbounded_interval(groups: Groups) -> tuple[float, float] | None:
    """For scores without bounds. Only the samples that changed show how large a change can be, so it takes two."""
    from scipy.special import stdtrit  # slow to import, and most reports do without

    changed = sum(group.changed for _, group in groups)
    place = int(np.argmax([weight**2 * group.moments.variance for weight, group in groups]))
    noisiest = groups[place][1]
    if changed < 2 or not noisiest.moments.variance:
        return None
    centre = noisiest.moments.mean
    well_seen = changed >= _MANY_CHANGES and sum(len(group.values) for _, group in groups) >= _MANY_SAMPLES
    share = _SHARE_OF_LARGEST if well_seen else 2  # few samples may have missed a long tail
    reach = share * float(np.abs(noisiest.values - centre).max())
    deviations = float(stdtrit(max(noisiest.changed, 2) - 1, 0.975))  # Student's t
    return _end(groups, place, centre - reach, -deviations), _end(groups, place, centre + reach, deviations)
