import csv
from dataclasses import replace

import pytest
from matplotlib.image import imread
from openpyxl import load_workbook
from test_statistics import summary_of

from kv_lm_eval.report import print_tables, write_reports

NAME = "=HYPERLINK(1)|$a_b$\x1b[2J"
PREDICTIONS = ["=1+1", "#N/A", "bell\x07\x00\ud800", "x" * 40000]


@pytest.fixture(scope="module")
def summary():
    scores = {
        "dense": {"qasper": [0.5, 0.25, 1], "lcc": [1, 1, 1]},
        "h2o ratio=4": {"qasper": [0.5, 0, 0], "lcc": [1, 1, 0]},
    }
    plain = summary_of(scores)
    for outcome, text in zip(plain.study.experiments[1].outcomes.values(), PREDICTIONS, strict=False):
        outcome.output = text
    return replace(plain, study=replace(plain.study, model=NAME))


@pytest.fixture(scope="module")
def written(summary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_reports([summary], folder, tolerance=1)
    return folder


def test_workbooks_hold_real_numbers_under_frozen_fitted_headers(written):
    workbook = load_workbook(written / "excel_log/kv_longbench_results_summary.xlsx")
    assert workbook.sheetnames == ["results", "overview", "intervals", "tolerance", "provenance"]
    sheet = workbook["results"]
    assert [row[1:6] for row in sheet.values] == [
        ("method", "paras", "Single-Document QA", "Code", "All"),
        ("dense", None, 58.33, 100, 79.17),
        ("h2o", "ratio=4", 16.67, 66.67, 41.67),
    ]
    assert (sheet.freeze_panes, sheet["E2"].number_format) == ("D2", "0.00")
    assert sheet.column_dimensions["D"].width > len("Single-Document QA")


def test_names_and_predictions_stay_text_in_a_workbook(written):
    workbook = load_workbook(written / "excel_log/kv_longbench_results_detailed.xlsx")
    assert {cell.data_type for sheet in workbook for row in sheet.iter_rows() for cell in row} == {"s", "n"}
    assert workbook["results"]["A2"].value == "=HYPERLINK(1)|$a_b$\\x1b[2J"
    shown = [row[-1] for row in workbook["predictions"].values if row[1] == "h2o"]
    assert shown[:4] == ["=1+1", "#N/A", "bell\\x07\\x00\\ud800", "x" * 32767]


def test_names_stay_text_in_the_other_formats(written, summary, capsys):
    with (written / "tables/longbench_overview.csv").open() as file:
        row = list(csv.DictReader(file))[1]
    assert (row["model"][:2], float(row["vs dense"])) == ("'=", -37.5)
    assert "\\|\\$a_b\\$" in (written / "tables/longbench_summary.md").read_text()
    assert "\\$a\\_b\\$" in (written / "tables/longbench_summary.tex").read_text()
    print_tables([summary], tolerance=1)
    assert "\x1b" not in capsys.readouterr().out


def test_the_plot_shows_the_method(written):
    pixels = imread(written / "plots/longbench_m.png")
    assert (pixels[..., 2] - pixels[..., 0] > 0.4).sum() > 50  # the first line is blue
