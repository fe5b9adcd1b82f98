"""`eval.py`: filters and scores prediction folders, and writes the workbooks or a view."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.report import tables, write_reports
from kv_lm_eval.runs.files import Row, digest, file_name
from kv_lm_eval.runs.outputs import drafting
from kv_lm_eval.runs.prediction_folders import PredictionFolder, as_studies
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import BASELINES, Experiment, Study
from kv_lm_eval.suites.rescoring import read_folders, rescoring
from longbench.layouts import find_folders
from longbench.sources import chosen_tasks
from longbench.suite import Suite


def _has(text: str, wanted: Sequence[str] | None) -> bool:
    return not wanted or any(part.lower() in text.lower() for part in wanted)


def _filtered(study: Study, options: argparse.Namespace) -> Study | None:
    """The baseline stays beside whatever passes, since differences are taken from it."""

    def passes(each: Experiment) -> bool:
        paras = f"{each.parameters} {each.compression.get('label', '')}"
        labels = (each.method, paras) if each.method else (each.name, each.name)  # others' files have only a name
        return _has(labels[0], options.methods) and _has(labels[1], options.paras)

    compressors = [Path(name).name for name in options.compressor or []]
    own = [x for x in study.experiments if not x.compression or _has(x.compression["compressor"], compressors)]
    if compressors and not any(each.compression for each in own):
        return None
    if not _has(study.name, options.model and [options.model]) or not any(map(passes, own)):
        return None
    baselines = [each for each in own if each.method in BASELINES] or list(filter(None, [study.dense]))
    baselines = [] if options.view == "pred" else baselines
    chosen = [each for each in study.experiments if each in baselines or (each in own and passes(each))]
    return replace(study, experiments=chosen)


def _compressor_rows(summary: Summary, compressor: str, detailed: bool, every: Sequence[Summary]) -> Iterator[Row]:
    """The compressor's experiments, and the KV methods that ran on the same samples."""
    study = summary.study
    has_original = any(
        each.compression.get("compressor") == compressor and each.method == "original" for each in study.experiments
    )
    for experiment in study.experiments:
        own = experiment.compression
        if own.get("compressor", compressor) == compressor and not (has_original and experiment.method == "dense"):
            row = tables.score_row(summary, experiment, every, detailed)
            paras = (
                [own["label"].removeprefix(own["method"]).lstrip("_"), own["kv"]]
                if "label" in own
                else [experiment.parameters]
            )
            paras += [tables.spelled(study.protocol)] * (study.name != study.model)
            sizes = {"kept": summary.headline(experiment).kept_fraction, "actual_ratio": own.get("actual_ratio")}
            yield row | {"paras": " ".join(filter(None, paras))} | sizes


def _write_compressor_workbooks(summaries: Sequence[Summary], output_dir: Path) -> None:
    from kv_lm_eval.report.excel import write_workbook

    books: dict[tuple[str, str], list[Summary]] = {}
    for summary in summaries:
        for compressor in {each.compression.get("compressor") for each in summary.study.experiments} - {None}:
            books.setdefault((str(compressor), summary.study.benchmark.name), []).append(summary)
    for (compressor, bench), own in books.items():
        for kind in ("detailed", "summary"):
            rows = [row for each in own for row in _compressor_rows(each, compressor, kind == "detailed", own)]
            path = output_dir / "excel_log" / f"{compressor}_{bench}_results_{kind}.xlsx"
            write_workbook(path, {"results": tables.Table(rows)})


def _filter_name(options: argparse.Namespace) -> str:
    """Names the folder for a filter's reports. It is empty without a filter."""
    given = {
        "model": [Path(options.model).name] if options.model else None,
        "method": options.methods,
        "paras": options.paras,
        "compressor": options.compressor,
        "dataset": options.tasks,
    }
    words = [word for option, values in given.items() if values for word in (option, *values)]
    name = "-".join(words)
    return name if not words or name == file_name(name) else f"{file_name(name)}-{digest(words)[:6]}"


def _only_tasks(folder: PredictionFolder, tasks: set[str]) -> PredictionFolder:
    return replace(folder, files={task: paths for task, paths in folder.files.items() if task in tasks})


def _nothing_passes(folders: Sequence[PredictionFolder], model: str | None) -> UsageError:
    names = [folder.name for folder in folders]
    if model and not any(model.lower() in name.lower() for name in names):
        return unknown_name("experiment", model, names)
    return UsageError(f"No experiment passes the filters. There are: {', '.join(names)}.")


def evaluate(suites: Sequence[Suite], options: argparse.Namespace) -> None:
    root = options.data_dir or options.output_dir or Path()
    output_dir = options.output_dir or root
    options.model = options.model and Path(options.model).name
    found = find_folders(root, suites)
    if not found:
        raise UsageError(
            f"No predictions in {root.resolve()}: expected {suites[0].prediction_folder}/<name>/, the official "
            "results/, or <model>/<task>/<Method>.json."
        )
    # A whole name picks that one experiment, as the official scorer's --model does.
    named = [folder for folder in found if (folder.benchmark, folder.name) == (suites[0], options.model)]
    wanted = {task for suite in suites for task in suite.tasks}
    if options.tasks:
        wanted = {task for suite in suites for task in chosen_tasks(suite, options.tasks, among=suites)}
    folders = [_only_tasks(folder, wanted) for folder in named or found if folder.files.keys() & wanted]
    # A result.json must never lose the tasks that a filter leaves out.
    complete = [folder for folder in named or found if folder.files.keys() <= wanted]

    scoring = {"code_backend": options.code_backend} if options.code_backend else {}
    predictions = read_folders(folders, root)
    studies = as_studies(predictions, scoring)
    for study in studies:
        study.references = {task: rows for task, rows in study.references.items() if task in wanted}
    if not named:
        studies = list(filter(None, (_filtered(study, options) for study in studies)))
    if not studies:
        raise _nothing_passes(found, options.model)

    with rescoring(root, output_dir, options) as run:
        summaries = run.score(studies, show=not options.view)
        if options.view:
            from longbench.views import VIEWS

            with drafting() as draft:
                VIEWS[options.view](summaries, folders, draft / "exp_pics")
                for path in run.output.add(draft):
                    print(path)
        elif not named and (name := _filter_name(options)):
            with run.output.edition(f"filter {name}") as edition, drafting() as draft:
                write_reports(summaries, draft / "filtered" / name, options.tolerance)
                _write_compressor_workbooks(summaries, draft / "filtered" / name)
                edition.add(draft)
            print(f"\nThe workbooks and tables of this filter are in {output_dir / 'filtered' / name}.")
        elif not named:
            everything = run.report_all([suite.name for suite in suites], predictions, scoring)
            with run.output.edition("compressors' workbooks") as edition, drafting() as draft:
                _write_compressor_workbooks(everything, draft)
                edition.add(draft)
        score_files = run.write_scores(summaries, complete)
    if named and not options.view:
        for path in score_files:
            print(path.read_text(encoding="utf-8"))
