"""Heat maps of recall: length across, depth down, red for 0% and green for 100%."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kv_lm_eval.report.plots import panels, title_of
from kv_lm_eval.report.tables import printable
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import Experiment
from niah.scoring import Place

_Strip = tuple[str, Experiment, str, int]  # one column of a map: its label, experiment, needle and length
_MAX_NUMBERED_CELLS = 250


def _draw(axes: Any, summary: Summary, strips: Sequence[_Strip], title: str, across: str) -> Any:
    depths = sorted({Place.of(task).depth for task in summary.study.references})
    grid = np.full((len(depths), len(strips)), np.nan)
    for column, (_, experiment, needle, length) in enumerate(strips):
        for row, depth in enumerate(depths):
            if (
                cell := summary.cells[experiment.name].get(str(Place(needle, length, depth)))
            ) and cell.score is not None:
                grid[row, column] = cell.score
                if grid.size <= _MAX_NUMBERED_CELLS:
                    colour = "black" if 20 < cell.score < 80 else "white"
                    axes.text(column, row, f"{cell.score:.0f}", ha="center", va="center", fontsize=7, color=colour)
    axes.set_xticks(range(len(strips)), [printable(label) for label, *_ in strips], rotation=45, ha="right", fontsize=8)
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
    lengths: dict[str, list[int]] = {}
    for needle, length in sorted({Place.of(task)[:2] for task in summary.study.references}):
        lengths.setdefault(needle, []).append(length)
    experiments = summary.study.experiments
    sheet: dict[str, Sequence[_Strip]] = {}
    for experiment in experiments:
        maps: dict[str, Sequence[_Strip]] = {
            f"{experiment.label}, {needle} needle": [(str(length), experiment, needle, length) for length in own]
            for needle, own in lengths.items()
        }
        _figure(stem.parent / "heatmaps" / f"{experiment.name}.png", summary, maps, "length", per_row=3)
        sheet |= maps
    across, per_row = "length", 3 if len(lengths) % 2 else 4
    if all(len(own) == 1 for own in lengths.values()):  # maps one cell wide read better as columns of one map
        sheet = {
            f"{needle} needle, length {length}": [(each.label, each, needle, length) for each in experiments]
            for needle, (length,) in lengths.items()
        }
        across = ""
    _figure(stem.with_name(f"{stem.name}_heatmaps.png"), summary, sheet, across, per_row)
