"""A study's cells, what a reader must know about its rows, and the highest ratio within a tolerance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kv_lm_eval.runs.benchmark import Columns, Scale
from kv_lm_eval.runs.comparison import Cell, Comparison
from kv_lm_eval.runs.study import BASELINES, Experiment, Study
from kv_lm_eval.runs.versions import Superseded, superseded_methods


@dataclass(frozen=True)
class Summary:
    study: Study
    columns: Columns
    cells: dict[str, dict[str, Cell]]  # by experiment and column name
    superseded: Mapping[str, Sequence[Superseded]]  # by experiment name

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
        if self.study.benchmark.paired and any(each.setting.get("online") for each in self.study.experiments):
            notes.append("With an online setting, every row's cache is counted at the end of the sample.")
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
        tasks = self.study.provenance.get("tasks", {})
        truncated = sum(facts.get("truncated", 0) for task, facts in tasks.items() if done.get(task))
        headline = self.headline(experiment)
        unpaired = self.study.dense is not None and headline.pairs < headline.samples
        found = {
            "superseded": ", ".join(map(str, self.superseded[experiment.name])),
            "bytes": "computed" * computed,
            "missing": ", ".join(missing),
            "partial": ", ".join(partial),
            "pairs with dense": f"{headline.pairs}/{headline.samples}" if unpaired else "",
            "unfinished thinking": unfinished,
            "truncated": 0 if experiment.compression else truncated,  # a compressed prompt has its own count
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

    def why_no_verdict(self, experiment: Experiment) -> str | None:
        """None if the experiment can be held against a tolerance."""
        cell = self.headline(experiment)
        if self.superseded[experiment.name]:
            return "superseded"
        if cell.pairs < cell.expected:
            return f"{cell.pairs} of {cell.expected} pairs"
        if cell.scale is Scale.UNKNOWN:
            return "the metric has no known scale"
        return "no interval" if cell.interval is None else None

    def most_compressed_within(self, experiments: Sequence[Experiment], tolerance: float) -> Experiment | None:
        """The last of `experiments` that gets a verdict, and whose interval allows no loss beyond the tolerance."""
        for experiment in reversed(experiments):
            interval = self.headline(experiment).interval
            if interval is None or self.why_no_verdict(experiment):
                continue
            low, high = interval
            worst_loss = high if self.columns.headline.lower_is_better else -low
            if worst_loss <= tolerance + 1e-9:
                return experiment
        return None


def _showing_version(experiment: Experiment, superseded: Sequence[Superseded]) -> Experiment:
    """The version becomes a parameter, which keeps the row apart from today's method in tables and plots."""
    if not superseded:
        return experiment
    version = "version=" + "+".join(str(each.version) for each in superseded)
    if version in experiment.parameters.split():  # it was read from prediction files
        return experiment
    return replace(experiment, parameters=f"{experiment.parameters} {version}".strip())


def summarise(study: Study) -> Summary:
    superseded = superseded_methods(study.experiments)
    study = replace(study, experiments=[_showing_version(each, superseded[each.name]) for each in study.experiments])
    columns, comparison = study.benchmark.columns(study.references), Comparison(study)
    cells = {experiment.name: comparison.cells(experiment, columns.distinct()) for experiment in study.experiments}
    return Summary(study, columns, cells, superseded)
