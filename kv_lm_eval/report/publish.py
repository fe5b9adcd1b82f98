"""Prints and writes the reports."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kv_lm_eval.report import tables, text
from kv_lm_eval.runs.exports import export_all
from kv_lm_eval.runs.files import file_name, write_json, write_text
from kv_lm_eval.runs.outputs import OutputFolder, drafting
from kv_lm_eval.runs.outside import outside_studies
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.store import in_bulk
from kv_lm_eval.runs.study import load_studies

WORKBOOK = "excel_log/kv_all_results.xlsx"
_TEXT_FORMATS = {"csv": text.as_csv, "md": text.as_markdown, "tex": text.as_latex}


@in_bulk()
def report_store(scorer: Scorer, folder: OutputFolder, tolerance: float, workbook: bool = False) -> list[Summary]:
    """Writes the official files and the reports of all that the store holds."""
    from filelock import FileLock

    # Runs take turns, so that the last to write has also read the store last.
    with FileLock(scorer.store.folder / ".reports.lock"):
        return _report_store(scorer, folder, tolerance, workbook)


def _report_store(scorer: Scorer, folder: OutputFolder, tolerance: float, workbook: bool) -> list[Summary]:
    studies = load_studies(scorer.store)
    scorer.score(studies)
    summaries = export_all([summarise(study) for study in studies], folder)
    others = outside_studies(scorer.store, studies)
    scorer.score(others)
    summaries += [summarise(study) for study in others]
    with folder.edition("reports") as edition, drafting() as draft:
        write_reports(summaries, draft, tolerance, workbook or (folder.path / WORKBOOK).exists())
        edition.add(draft)
    return summaries


def write_reports(summaries: Sequence[Summary], output_dir: Path, tolerance: float, workbook: bool = False) -> None:
    """`workbook` adds one workbook for all benchmarks."""
    # Imported here, so that printing a table does not wait for them.
    from kv_lm_eval.report.excel import write_workbook
    from kv_lm_eval.report.plots import plot_against_size

    together: dict[str, tables.Table] = {}
    names = dict.fromkeys(summary.study.benchmark.name for summary in summaries)
    for name in names:
        own = [summary for summary in summaries if summary.study.benchmark.name == name]
        scores = {"detailed": tables.scores(own, detailed=True), "summary": tables.scores(own, detailed=False)}
        shared = {
            "overview": tables.overview(own),
            "intervals": tables.intervals(own),
            "tolerance": tables.within_tolerance(own, tolerance),
        }
        if (layout := tables.own(own)).rows:
            scores["summary"] = layout
        if not own[0].study.benchmark.paired:
            scores, shared = {"summary": layout}, {}
        together[name] = scores["summary"]
        together |= {
            f"{name} {kind}": table for kind, table in (scores | shared).items() if kind in ("detailed", "overview")
        }
        for kind, table in (scores | shared).items():
            for suffix, render in _TEXT_FORMATS.items():
                write_text(output_dir / "tables" / f"{name}_{kind}.{suffix}", render(table))
        write_table_json(own, output_dir / "tables" / f"{name}.json", tolerance)
        for summary in own:
            stem = f"{name}_{file_name(summary.study.name)}"
            summary.study.benchmark.plot(summary, output_dir / "plots" / stem)
            if summary.by_method():
                plot_against_size(summary, [summary.columns.headline], output_dir / "plots" / f"{stem}.png")
                if len(summary.columns.summary) > 2:
                    plot_against_size(summary, summary.columns.summary, output_dir / "plots" / f"{stem}_summary.png")
        for kind, table in scores.items():
            sheets = {"results": table, **shared, "provenance": tables.provenance(own)}
            extra = {"predictions": tables.examples(own)} if kind == "detailed" else {}
            write_workbook(output_dir / "excel_log" / f"kv_{name}_results_{kind}.xlsx", sheets | extra)
    if workbook:
        write_workbook(output_dir / WORKBOOK, together | {"provenance": tables.provenance(summaries)})


def write_table_json(summaries: Sequence[Summary], path: Path, tolerance: float) -> None:
    def described(summary: Summary) -> dict[str, Any]:
        experiments = [
            {
                "name": experiment.name,
                "method": experiment.method,
                "parameters": experiment.parameters,
                "flags": summary.flags(experiment),
                **summary.remarks(experiment),
                "columns": {name: asdict(cell) for name, cell in summary.cells[experiment.name].items()},
            }
            for experiment in summary.study.experiments
        ]
        return {
            "name": summary.study.name,
            "headline": summary.columns.headline.name,
            "table": summary.study.benchmark.table(summary),
            "experiments": experiments if summary.study.benchmark.paired else [],
            "tolerance": tables.within_tolerance([summary], tolerance).rows,
            "provenance": tables.facts(summary),
        }

    write_json(path, {"format": 1, "studies": [described(summary) for summary in summaries]})


def _by_setting(table: tables.Table, summary: Summary) -> tables.Table:
    """Without the columns that the heading already gives."""
    rows = [
        {"setting": experiment.label} | {name: row[name] for name in row if name not in ("model", "method", "paras")}
        for row, experiment in zip(table.rows, summary.study.experiments, strict=True)
    ]
    return replace(table, rows=rows)


def _print_comparison(summary: Summary, tolerance: float) -> None:
    if len(summary.columns.summary) > 1:
        scores = _by_setting(tables.scores([summary], detailed=False), summary)
        print(text.as_terminal(replace(scores, rows=[row | {"flags": ""} for row in scores.rows])) + "\n")
    overview = _by_setting(tables.overview([summary]), summary)
    for row in overview.rows:
        del row["pairs"]  # the flags give them, where they are fewer than the samples
    print(text.as_terminal(overview))
    if verdicts := tables.within_tolerance([summary], tolerance).rows:
        listed = "; ".join(f"{row['method']}: {row['highest within']}" for row in verdicts)
        question = f"Most compressed within {tolerance:g} of dense in {summary.columns.headline.name}"
        print(tables.printable(f"\n{question}, interval included. {listed}."))


def print_tables(summaries: Sequence[Summary], tolerance: float) -> None:
    for summary in summaries:
        study = summary.study
        print(tables.printable(f"\n{study.benchmark.name}: {study.model} {tables.spelled(study.protocol)}\n"))
        if rows := study.benchmark.table(summary):
            print(text.as_terminal(tables.Table(rows)))
        else:
            _print_comparison(summary, tolerance)
        for note in summary.notes():
            print(tables.printable(note))
