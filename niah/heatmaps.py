"""Heat maps of recall: length across, depth down, red for 0% and green for 100%."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kv_lm_eval.report.plots import panels, title_of
from kv_lm_eval.report.tables import printable
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import Experiment
from niah.scoring import cell_name, needle_and_length

_Strip = tuple[str, Experiment, str]  # one column of a map: its label, experiment and task
_MAX_NUMBERED_CELLS = 250


def _draw(axes: Any, summary: Summary, strips: Sequence[_Strip], title: str, across: str) -> Any:
    depths = sorted({reference["depth"] for _, _, task in strips for reference in summary.study.references[task]})
    grid = np.full((len(depths), len(strips)), np.nan)
    for column, (_, experiment, task) in enumerate(strips):
        for row, depth in enumerate(depths):
            if (cell := summary.cells[experiment.name].get(cell_name(task, depth))) and cell.score is not None:
                grid[row, column] = cell.score
                if grid.size <= _MAX_NUMBERED_CELLS:
                    colour = "black" if 20 < cell.score < 80 else "white"
                    axes.text(column, row, f"{cell.score:.0f}", ha="center", va="center", fontsize=7, color=colour)
    axes.set_xticks(
        range(len(strips)), [printable(label) for label, _, _ in strips], rotation=45, ha="right", fontsize=8
    )
    axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths], fontsize=8)
    axes.set(xlabel=across, ylabel="depth, %")
    axes.set_title(printable(title), fontsize=10)
    return axes.imshow(grid, cmap="RdYlGn", vmin=0, vmax=100, aspect="auto")


def _figure(path: Path, summary: Summary, maps: dict[str, Sequence[_Strip]], across: str, per_row: int) -> None:
    width = max(3.0, 0.42 * max(map(len, maps.values())))
    with panels(path, title_of(summary), len(maps), per_row, (width, 3.2)) as axes:
        images = [
            _draw(each, summary, strips, title, across)
            for each, (title, strips) in zip(axes, maps.items(), strict=True)
        ]
        axes[0].figure.colorbar(images[0], ax=axes, label="word recall, %", aspect=30)


def draw_heatmaps(summary: Summary, stem: Path) -> None:
    """A picture per setting, and one sheet of them all."""
    by_needle: dict[str, list[str]] = {}
    for task in sorted(summary.study.references, key=needle_and_length):
        by_needle.setdefault(needle_and_length(task)[0], []).append(task)
    experiments = summary.study.experiments
    sheet: dict[str, Sequence[_Strip]] = {}
    for experiment in experiments:
        maps: dict[str, Sequence[_Strip]] = {
            f"{experiment.label}, {needle} needle": [
                (str(needle_and_length(task)[1]), experiment, task) for task in tasks
            ]
            for needle, tasks in by_needle.items()
        }
        _figure(stem.parent / "heatmaps" / f"{experiment.name}.png", summary, maps, "length", per_row=3)
        sheet |= maps
    across, per_row = "length", 3 if len(by_needle) % 2 else 4
    if all(len(tasks) == 1 for tasks in by_needle.values()):  # maps one cell wide read better as columns of one map
        sheet = {
            f"{needle} needle, length {needle_and_length(task)[1]}": [(each.label, each, task) for each in experiments]
            for needle, (task,) in by_needle.items()
        }
        across = ""
    _figure(stem.with_name(f"{stem.name}_heatmaps.png"), summary, sheet, across, per_row)
