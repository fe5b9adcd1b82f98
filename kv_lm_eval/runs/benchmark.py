"""What a benchmark tells the runner and the reports. It holds no model code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kv_lm_eval.errors import unknown_name

if TYPE_CHECKING:
    from kv_lm_eval.runs.statistics import Summary
    from kv_lm_eval.runs.study import Study

SampleId = tuple[str, int]  # the task, and the sample's place in it
Reference = Mapping[str, Any]


def percent(means: Any) -> Any:
    return 100 * means[..., 0]


class Scale(StrEnum):
    """What a column's numbers are, and so what a tolerance means for them."""

    POINTS = "points"  # the mean of samples' scores from 0 to 100
    PERPLEXITY = "perplexity"
    UNKNOWN = "unknown"  # it gets no verdict


@dataclass(frozen=True)
class Column:
    """A score in a table: a statistic of some samples, or the weighted mean of those of its parts that have one."""

    name: str
    samples: tuple[SampleId, ...] = ()
    parts: tuple["Column", ...] = ()
    weight: float = 1.0
    statistic: Callable[[Any], Any] = percent  # of the samples' mean scores, an array (..., numbers per sample)
    decimals: int = 2
    lower_is_better: bool = False
    only_whole: bool = False  # blank unless every sample is there, since readers hold it against papers
    per_sample: bool = True  # false where the statistic is no function of the samples, and so has no interval
    scale: Scale | None = None  # of a `statistic` of your own; a column with parts has theirs

    @property
    def known_scale(self) -> Scale:
        return self.scale or (Scale.POINTS if self.statistic is percent else Scale.UNKNOWN)

    def leaves(self) -> Iterator["Column"]:
        """The columns without parts that this one is made of."""
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


@dataclass(frozen=True)
class Columns:
    detailed: Sequence[Column]
    summary: Sequence[Column]
    headline: Column  # the one that is plotted and held against the tolerance

    def distinct(self) -> list[Column]:
        return list({column.name: column for column in [*self.detailed, *self.summary, self.headline]}.values())


class Benchmark(ABC):
    name: str
    metric_version: ClassVar[int] = 1  # raise it when a metric changes, so that stored scores are not reused
    has_answers: ClassVar[bool] = True  # outputs can be identical to dense's
    paired: ClassVar[bool] = True  # differences from dense mean something

    @abstractmethod
    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> float | list[float]:
        """One sample's score. It runs in a worker process."""

    @abstractmethod
    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        """How the samples of these tasks add up."""

    def answer(self, output: Any) -> Any:
        """The part of an output that can be identical to dense's, or None."""
        return output if self.has_answers else None

    def official_samples(self, task: str) -> int | None:
        return None

    def notes(self, study: "Study") -> list[str]:
        """What a reader must know before comparing the study with published numbers."""
        return []

    def table(self, summary: "Summary") -> list[dict[str, Any]]:
        """Rows of a layout of the benchmark's own, which then leads its reports."""
        return []

    def remarks(self, scores: Mapping[str, float | None], study: "Study") -> dict[str, Any]:
        """More entries for a row of the summary table, from its score in each column."""
        return {}

    def export(self, summary: "Summary", output_dir: Path) -> None:  # noqa: B027
        """Writes the benchmark's own files."""

    def plot(self, summary: "Summary", stem: Path) -> None:  # noqa: B027
        """Draws the benchmark's own pictures, at paths that start with `stem`."""


@dataclass(frozen=True)
class Protocol:
    """What makes a study, beside the model."""

    benchmark: Benchmark
    shown: Mapping[str, Any]  # named in every table, even at its default
    departures: Mapping[str, Any]  # options that differ from the benchmark's defaults
    scoring: Mapping[str, Any]
    data: str = ""  # a checksum of what all tasks draw on, if runs with other data must stay apart


def task_column(task: str, references: Sequence[Reference], name: str | None = None) -> Column:
    return Column(name or task, tuple((task, index) for index in range(len(references))))


def load_benchmark(name: str) -> Benchmark:
    """Only installed entry points are loaded, so a store cannot name code to run."""
    known = entry_points(group="kv_lm_eval.benchmarks")
    if name not in known.names:
        raise unknown_name("benchmark", name, sorted(known.names))
    return known[name].load()
