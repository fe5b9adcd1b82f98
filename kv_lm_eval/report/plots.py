"""Score against measured cache size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from kv_lm_eval.report.tables import printable, spelled
from kv_lm_eval.runs.benchmark import Column
from kv_lm_eval.runs.comparison import Cell
from kv_lm_eval.runs.files import replacing
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import Experiment

_LEGEND_ROWS_PER_INCH = 3.8
MARKERS = "os^Dv<P*X"
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42}


@contextmanager
def panels(
    path: Path, title: str, count: int, across: int = 3, size: tuple[float, float] = (4, 3)
) -> Iterator[list[Any]]:
    """Yields axes to draw on, then saves the figure with one legend for all."""
    across = min(across, count)
    down = math.ceil(count / across)
    with rc_context(_STYLE):
        figure = Figure(
            figsize=(max(size[0] * across + 1.5, 7.5), max(size[1] * down + 0.5, 4.5)), layout="constrained"
        )
        axes = [figure.add_subplot(down, across, place + 1) for place in range(count)]
        yield axes
        figure.suptitle(printable(title), fontsize=11, wrap=True)
        legend = {
            label: handle for each in axes for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
        }
        if legend:
            columns = math.ceil(len(legend) / (_LEGEND_ROWS_PER_INCH * figure.get_figheight()))
            box = figure.legend(
                legend.values(), legend.keys(), loc="outside right center", frameon=False, ncols=columns
            )
            figure.set_figwidth(figure.get_figwidth() + max(0, box.get_window_extent().width / figure.dpi - 2))
        with replacing(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:], dpi=130)


def title_of(summary: Summary) -> str:
    study = summary.study
    partial = (
        " (partial run; hollow marks are incomplete)"
        if any(cell.samples < cell.expected for cell in map(summary.headline, study.experiments))
        else ""
    )
    return f"{study.benchmark.name}: {study.model}, {spelled(study.protocol)}".rstrip(", ") + partial


def plot_against_size(summary: Summary, columns: Sequence[Column], path: Path) -> None:
    with panels(path, f"{title_of(summary)}\nbars: 95% interval of the difference from dense", len(columns)) as axes:
        for each, column in zip(axes, columns, strict=True):
            _draw(each, summary, column)


@dataclass(frozen=True)
class Point:
    x: float | None
    cell: Cell

    @classmethod
    def of(cls, summary: Summary, experiment: Experiment, column: str, measure: str) -> "Point":
        cell = summary.cells[experiment.name][column]
        return cls(getattr(cell, measure), cell)


def draw_lines(
    axes: Any, summary: Summary, column: str, lines: Mapping[str, Sequence[Point]], baseline: str, bars: bool
) -> None:
    """An incomplete point is hollow, and stands apart from its line."""
    dense = summary.study.dense
    if dense and (score := summary.cells[dense.name][column].score) is not None:
        axes.axhline(score, color="grey", linestyle="--", linewidth=1, label=baseline)
    for place, ((label, points), marker) in enumerate(zip(lines.items(), cycle(MARKERS))):
        every = sorted(
            ((each.x, each.cell) for each in points if each.x and each.cell.score is not None), key=itemgetter(0)
        )
        whole = [(x, cell) for x, cell in every if cell.samples == cell.expected]
        style = {"color": f"C{place}", "linewidth": 1.3}
        for x, cell in (point for point in every if point not in whole):
            axes.plot(x, cell.score, marker=marker, markerfacecolor="none", **style)
        axes.plot(
            [x for x, _ in whole], [cell.score for _, cell in whole], marker=marker, label=printable(label), **style
        )
        for x, cell in whole if bars else ():
            if cell.interval and cell.difference is not None and cell.score is not None:
                ends = [cell.score - cell.difference + end for end in cell.interval]
                axes.plot([x, x], ends, marker="_", alpha=0.45, **style)
    axes.set_title(printable(column))
    axes.grid(alpha=0.25)


def _draw(axes: Any, summary: Summary, column: Column) -> None:
    lines = {
        family: [Point.of(summary, each, column.name, "size") for each in experiments]
        for family, experiments in summary.by_method().items()
    }
    draw_lines(axes, summary, column.name, lines, baseline="dense", bars=True)
    axes.set_xscale("log", base=2)
    axes.set_xlim(right=1.05)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(
        xlabel="measured cache size, share of dense",
        ylabel="lower is better" if column.lower_is_better else "higher is better",
    )
