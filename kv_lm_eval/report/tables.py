"""Lays summaries out as tables of plain values. Every format prints these."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kv_lm_eval.runs.comparison import Cell
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import Experiment

EXAMPLES_PER_TASK = 3
_DECIMALS = {"identical": 3, "kept": 3, "shrunk": 3, "cache GB": 4}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters spelled out: a terminal would obey them, and a workbook cannot hold them."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@dataclass
class Table:
    rows: list[dict[str, Any]]  # a row may lack a column
    decimals: Mapping[str, int] = field(default_factory=dict)

    @property
    def headers(self) -> list[str]:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        return sorted(names, key=lambda name: name == "flags")

    def places(self, header: str) -> int:
        return self.decimals.get(header) or _DECIMALS.get(header, 2)

    def values(self) -> list[list[Any]]:
        """Rounded numbers, printable text, and None for a blank."""

        def shown(header: str, value: Any) -> Any:
            if isinstance(value, float):
                return round(value, self.places(header)) + 0.0  # no "-0.00"
            return printable(value) or None if isinstance(value, str) else value

        headers = self.headers
        return [[shown(header, row.get(header)) for header in headers] for row in self.rows]


def _each(summaries: Iterable[Summary]) -> Iterator[tuple[Summary, Experiment]]:
    return ((summary, experiment) for summary in summaries for experiment in summary.study.experiments)


def spelled(options: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())


def _identity(summary: Summary, experiment: Experiment) -> dict[str, Any]:
    paras = f"{experiment.parameters} {spelled(summary.study.protocol)}".strip()
    return {"model": summary.study.model, "method": experiment.method, "paras": paras}


def _measures(cell: Cell) -> dict[str, Any]:
    low, high = cell.interval or (None, None)
    return {
        "vs dense": cell.difference,
        "95% low": low,
        "95% high": high,
        "identical": cell.identical,
        "kept": cell.kept_fraction,
        "MiB": None if cell.bytes is None else cell.bytes / 2**20,
        "shrunk": cell.shrunk,
        "samples": cell.samples,
        "pairs": cell.pairs,
    }


def _decimals(summaries: Sequence[Summary]) -> dict[str, int]:
    places = {column.name: column.decimals for summary in summaries for column in summary.columns.distinct()}
    return places | dict.fromkeys(["score", "vs dense", "95% low", "95% high"], max(places.values(), default=2))


def score_row(summary: Summary, experiment: Experiment, table: Sequence[Summary], detailed: bool) -> dict[str, Any]:
    """Studies that share a `table` may have other tasks, and then their means do not compare."""
    names = (column.name for each in table for column in (each.columns.detailed if detailed else each.columns.summary))
    cells = summary.cells[experiment.name]
    values = {name: cells[name].score if name in cells else None for name in names}
    remarks = {} if detailed else summary.remarks(experiment)
    absent = dict.fromkeys(
        task for each in table for task in each.study.references if task not in summary.study.references
    )
    flags = [summary.flags(experiment), f"missing: {', '.join(absent)}" if absent else ""]
    flags += ["unofficial sample counts"] * bool(summary.unofficial_counts())
    return _identity(summary, experiment) | values | remarks | {"flags": "; ".join(filter(None, flags))}


def scores(summaries: Sequence[Summary], detailed: bool) -> Table:
    """A row per experiment, and a column per task or per category."""
    return Table([score_row(*each, summaries, detailed) for each in _each(summaries)], _decimals(summaries))


def own(summaries: Sequence[Summary]) -> Table:
    """The benchmark's own layout, if it has one."""
    rows = [
        {"model": each.study.model, "paras": spelled(each.study.protocol)} | row
        for each in summaries
        for row in each.study.benchmark.table(each)
    ]
    return Table(rows)


def overview(summaries: Sequence[Summary]) -> Table:
    """A row per experiment: the headline score beside what it cost."""
    rows = [
        _identity(summary, experiment)
        | {summary.columns.headline.name: summary.headline(experiment).score}
        | _measures(summary.headline(experiment))
        | {"flags": summary.flags(experiment)}
        for summary, experiment in _each(summaries)
    ]
    return Table(rows, _decimals(summaries))


def intervals(summaries: Sequence[Summary]) -> Table:
    """A row per experiment and column."""
    rows = [
        _identity(summary, experiment) | {"column": name, "score": cell.score} | _measures(cell) | {"of": cell.expected}
        for summary, experiment in _each(summaries)
        for name, cell in summary.cells[experiment.name].items()
    ]
    return Table(rows, _decimals(summaries))


def _verdict(summary: Summary, experiments: Sequence[Experiment], tolerance: float) -> dict[str, Any]:
    if best := summary.most_compressed_within(experiments, tolerance):
        cell = summary.headline(best)
        found: dict[str, Any] = {"highest within": best.parameters.split()[0], "measured ratio": 1 / (cell.size or 1)}
        return found | {name: _measures(cell)[name] for name in ("vs dense", "95% low", "95% high", "samples")}
    obstacles = [summary.why_no_verdict(experiment) for experiment in experiments]
    return {"highest within": "none" if None in obstacles else f"unknown ({obstacles[0]})"}


def within_tolerance(summaries: Sequence[Summary], tolerance: float) -> Table:
    """A row per method: its most compressed setting whose loss, interval included, is within the tolerance."""
    rows = []
    for summary in summaries:
        for family, experiments in summary.by_method().items():
            row: dict[str, Any] = {
                "model": summary.study.model,
                "method": family,
                "paras": spelled(summary.study.protocol),
            }
            row |= {"column": summary.columns.headline.name, "tolerance": tolerance}
            rows.append(row | _verdict(summary, experiments, tolerance))
    return Table(rows, _decimals(summaries))


def examples(summaries: Sequence[Summary]) -> Table:
    """Each experiment's answers to the first samples of each task."""
    rows = [
        _identity(summary, experiment) | {"task": task, "sample": index, "prediction": outcome.output}
        for summary, experiment in _each(summaries)
        for (task, index), outcome in experiment.outcomes.items()
        if index < EXAMPLES_PER_TASK and isinstance(outcome.output, str)
    ]
    return Table(rows)


def _flattened(prefix: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and depth:
        for name, item in value.items():
            yield from _flattened(f"{prefix} / {name}" if prefix else name, item, depth - 1)
    else:
        yield prefix, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def facts(summary: Summary) -> dict[str, Any]:
    study = summary.study
    return {
        "benchmark": study.benchmark.name,
        "notes": summary.notes(),
        "protocol": study.protocol,
        "scoring": {**study.scoring, "metric_version": study.benchmark.metric_version},
        "intervals": "95%, paired; a three-moment fit with one more sample at each end",
        **study.provenance,
        "settings": {
            each.name: {**each.setting, "prompt": each.compression} if each.compression else each.setting
            for each in study.experiments
        },
    }


def provenance(summaries: Sequence[Summary]) -> Table:
    rows = [
        {"study": summary.study.name, "item": item, "value": value}
        for summary in summaries
        for item, value in _flattened("", facts(summary), depth=2)
    ]
    return Table(rows)
