"""Tables as an Excel workbook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter

from kv_lm_eval.report.tables import Table, printable
from kv_lm_eval.runs.files import replacing

_MAX_WIDTH = 70
_LABELS = ("model", "method", "paras", "study")


def write_workbook(path: Path, sheets: Mapping[str, Table]) -> None:
    workbook = Workbook()
    workbook.remove(workbook.active)
    for name, table in sheets.items():
        if table.rows:
            _fill(workbook.create_sheet(name), table)
    with replacing(path) as temporary:
        workbook.save(temporary)


def _fill(sheet: Any, table: Table) -> None:
    headers, values = table.headers, table.values()
    for column, header in enumerate(headers, 1):
        number_format, width = "0." + "0" * table.places(header), 0
        for row, value in enumerate([printable(header), *(row[column - 1] for row in values)], 1):
            if value is None:
                continue
            cell = sheet.cell(row, column, value)
            if isinstance(value, str):
                cell.data_type = "s"  # openpyxl takes "=..." for a formula, and "#N/A" for an error
                if value.startswith(("=", "+", "-", "@")):
                    cell.quotePrefix = True  # and it stays text when the cell is edited
            elif isinstance(value, float):
                cell.number_format = number_format
            width = max(width, len(f"{value:.{table.places(header)}f}" if isinstance(value, float) else str(value)))
        if any(isinstance(row[column - 1], int | float) for row in values):
            sheet.cell(1, column).alignment = Alignment(horizontal="right")  # above its numbers
        sheet.column_dimensions[get_column_letter(column)].width = min(width + 3, _MAX_WIDTH)
    for cell in sheet[1]:
        cell.font, cell.fill = Font(bold=True), PatternFill("solid", fgColor="E8EDF3")
    sheet.freeze_panes = sheet.cell(2, 1 + sum(header in _LABELS for header in headers))
    sheet.page_setup.orientation, sheet.page_setup.fitToHeight = "landscape", 0
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
