"""Tables as terminal text, Markdown, LaTeX and CSV."""

import csv
import io
import re
import textwrap
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from kv_lm_eval.report.tables import Table, printable


def _formatted(table: Table, style: str, escape: Callable[[str], str] = str) -> str:
    headers, values = table.headers, table.values()
    shown = [place for place in range(len(headers)) if any(row[place] is not None for row in values)]

    def text(place: int, value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.{table.places(headers[place])}f}"
        return "" if value is None else escape(" ".join(str(value).split()))

    return tabulate(
        [[text(place, row[place]) for place in shown] for row in values],
        [escape(printable(headers[place])) for place in shown],
        tablefmt=style,
        disable_numparse=True,
        colalign=["left" if any(isinstance(row[place], str) for row in values) else "right" for place in shown],
    )


def as_terminal(table: Table) -> str:
    """Long headers wrap, so that rows fit a screen."""

    def wrapped(header: str) -> str:
        return textwrap.fill(header, 11, break_long_words=False)

    rows = [{wrapped(name): value for name, value in row.items()} for row in table.rows]
    return _formatted(Table(rows, {wrapped(name): places for name, places in table.decimals.items()}), "simple")


def as_markdown(table: Table) -> str:
    return _formatted(table, "pipe", lambda text: re.sub(r"([\\`*|<>\[\]&~$]|(?<!\w)_)", r"\\\1", text)) + "\n"


def as_latex(table: Table) -> str:
    return _formatted(table, "latex_booktabs") + "\n"


def as_csv(table: Table) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    file = io.StringIO()
    csv.writer(file).writerows([map(inert, row) for row in [table.headers, *table.values()]])
    return file.getvalue()
