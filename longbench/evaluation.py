"""`eval.py`: finds prediction folders, filters and scores them, and writes the workbooks or a view."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.report import tables, write_reports
from kv_lm_eval.runs.files import Row
from kv_lm_eval.runs.predictions import PredictionFolder, read_predictions
from kv_lm_eval.runs.statistics import Summary
from kv_lm_eval.runs.study import BASELINES, Experiment, Study
from kv_lm_eval.suites.rescoring import score_studies
from longbench.sources import chosen_tasks
from longbench.suite import Suite


def _folder(suite: Suite, name: str, path: Path, compressor: str = "") -> PredictionFolder:
    tasks = {f"{task}.jsonl" if compressor else suite.prediction_file(task): task for task in suite.tasks}
    paths = sorted(path.glob("[!.]*.jsonl"))
    for each in paths:
        if each.name not in tasks:
            raise UsageError(f"{each} is not named after a task of {suite.name}. Valid names: {', '.join(tasks)}.")
    return PredictionFolder(suite, name, path, {tasks[each.name]: each for each in paths}, compressor)


def _places(root: Path, suite: Suite) -> Iterator[tuple[Suite, str, Path, str]]:
    for path in sorted({each.parent for each in (root / suite.prediction_folder).glob("*/*.jsonl")}):
        yield suite, path.name, path, ""
    for path in sorted({each.parent for each in root.glob(f"*_pred/{suite.name}_*/result/*.jsonl")}):
        compressor = path.parents[1].name.removesuffix("_pred")
        yield suite, f"{compressor}_{path.parent.name}", path, compressor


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


def evaluate(suites: Sequence[Suite], options: argparse.Namespace) -> None:
    root = options.data_dir or options.output_dir or Path()
    output_dir = options.output_dir or root
    places = [place for suite in suites for place in _places(root, suite)]
    if not places:
        raise UsageError(f"No predictions in {root.resolve()}: expected {suites[0].prediction_folder}/<name>/.")
    # A whole name picks that one experiment, as the official scorer's --model does.
    named = [each for each in places if options.model and each[:2] == (suites[0], Path(options.model).name)]
    folders = [_folder(*place) for place in named or places]
    whole = {(folder.benchmark.name, folder.name): set(folder.files) for folder in folders}
    if options.tasks:
        wanted = {task for suite in suites for task in chosen_tasks(suite, options.tasks, among=suites)}
        folders = [
            replace(each, files={task: each.files[task] for task in each.files if task in wanted}) for each in folders
        ]
    scoring = {"code_backend": options.code_backend} if options.code_backend else {}
    studies = read_predictions([folder for folder in folders if folder.files], scoring)
    for study in studies if options.tasks else ():
        study.references = {task: rows for task, rows in study.references.items() if task in wanted}
    if not named:
        options.model = options.model and Path(options.model).name
        studies = list(filter(None, (_filtered(study, options) for study in studies)))
    if not studies:
        names = [name for _, name, _, _ in places]
        if options.model and not any(options.model.lower() in name.lower() for name in names):
            raise unknown_name("experiment", options.model, names)
        raise UsageError(f"No experiment passes the filters. There are: {', '.join(names)}.")
    # A result.json must never lose the tasks that a filter leaves out.
    complete = [each for each in folders if set(each.files) == whole[each.benchmark.name, each.name]]
    summaries = score_studies(studies, complete, root, output_dir, options, show=not options.view)
    if options.view:
        from longbench.views import VIEWS

        VIEWS[options.view](summaries, folders, output_dir / "exp_pics")
    elif named and complete:
        place = output_dir / folders[0].path.relative_to(root)
        print(((place.parent if folders[0].compressor else place) / "result.json").read_text(encoding="utf-8"))
    elif not named:
        write_reports(summaries, output_dir, options.tolerance)
        _write_compressor_workbooks(summaries, output_dir)
