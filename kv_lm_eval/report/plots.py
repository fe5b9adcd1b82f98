"""Score against measured cache size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from kv_lm_eval.report.tables import printable, spelled
from kv_lm_eval.runs.benchmark import Column
from kv_lm_eval.runs.files import replacing
from kv_lm_eval.runs.statistics import Summary

MARKERS = "os^Dv<P*X"
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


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
            figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
        with replacing(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:], dpi=130)


def title_of(summary: Summary) -> str:
    study = summary.study
    partial = (
        " (partial run; hollow marks are incomplete)"
        if any(summary.flags(experiment) for experiment in study.experiments)
        else ""
    )
    return f"{study.benchmark.name}: {study.model}, {spelled(study.protocol)}".rstrip(", ") + partial


def plot_against_size(summary: Summary, columns: Sequence[Column], path: Path) -> None:
    with panels(path, f"{title_of(summary)}\nbars: 95% interval of the difference from dense", len(columns)) as axes:
        for each, column in zip(axes, columns, strict=True):
            _draw(each, summary, column)


def _draw(axes: Any, summary: Summary, column: Column) -> None:
    dense = summary.study.dense
    if dense and (baseline := summary.cells[dense.name][column.name].score) is not None:
        axes.axhline(baseline, color="grey", linestyle="--", linewidth=1, label="dense")
    for place, ((family, experiments), marker) in enumerate(zip(summary.by_method().items(), cycle(MARKERS))):
        cells = [summary.cells[experiment.name][column.name] for experiment in experiments]
        every = [(cell.size, cell.score, cell) for cell in cells if cell.size and cell.score is not None]
        points = [point for point in every if point[2].samples == point[2].expected]
        style = {"color": f"C{place}", "linewidth": 1.3}
        for size, score, _ in (point for point in every if point not in points):
            axes.plot(size, score, marker=marker, markerfacecolor="none", **style)
        axes.plot([x for x, _, _ in points], [y for _, y, _ in points], marker=marker, label=printable(family), **style)
        for size, score, cell in points:
            if cell.interval and cell.difference is not None:
                ends = [score - cell.difference + end for end in cell.interval]
                axes.plot([size, size], ends, marker="_", alpha=0.45, **style)
    axes.set_xscale("log", base=2)
    axes.set_xlim(right=1.05)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(
        title=printable(column.name),
        xlabel="measured cache size, share of dense",
        ylabel="lower is better" if column.lower_is_better else "higher is better",
    )
    axes.grid(alpha=0.25)
