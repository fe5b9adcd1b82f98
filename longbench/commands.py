"""`kv-eval longbench`, `pred.py` and `eval.py`."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.runs.predictions import PredictionFolder
from kv_lm_eval.suites.options import (
    add_generation_options,
    add_report_options,
    add_sweep_options,
    chosen_names,
    listed,
    typed,
)
from kv_lm_eval.validation import PositiveInt
from longbench.infinite import INFINITEBENCH
from longbench.metrics import CODE_BACKENDS
from longbench.v1 import LONGBENCH, LONGBENCH_E
from longbench.v2 import LONGBENCH_V2

if TYPE_CHECKING:
    from longbench.sources import Source
    from longbench.suite import Suite

SUITES = {suite.name: suite for suite in (LONGBENCH, LONGBENCH_E, LONGBENCH_V2, INFINITEBENCH)}

logger = logging.getLogger("kv_lm_eval.longbench")


def _add_benchmark_options(parser: argparse.ArgumentParser) -> None:
    benches = parser.add_mutually_exclusive_group()
    benches.add_argument("--bench", type=str.lower, choices=SUITES)
    benches.add_argument("--e", dest="bench", action="store_const", const=LONGBENCH_E.name, help="--bench longbench-e")
    parser.add_argument("--code_backend", choices=CODE_BACKENDS, help="for code similarity (default: difflib)")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add, number = parser.add_argument, typed(PositiveInt)
    _add_benchmark_options(parser)
    add_generation_options(parser)
    add("--tasks", type=listed(), help="default: all, or all that --data_dir holds")
    add("--data_dir", type=Path, help="a folder with the benchmark's files (default: the Hugging Face hub)")
    add("--max_length", type=number, help="longer prompts lose their middle (default: the official one for the model)")
    add("--max_new_tokens", type=number, help="a cap on each task's official allowance")
    add("--thinking_tokens", type=number, help="lets the model think first, with this many more tokens")
    parser.set_defaults(run=_run)


def sweep(parser: argparse.ArgumentParser) -> None:
    """Run LongBench, LongBench-E, LongBench v2 or InfiniteBench, and report."""
    add_sweep_options(parser, output_dir="results/longbench")
    _add_run_options(parser)


def predict(parser: argparse.ArgumentParser) -> None:
    """Write pred/<name>/<task>.jsonl for a setting, and for dense beside it."""
    add_sweep_options(parser, output_dir=".", methods="dense")
    _add_run_options(parser)


def _sources(suite: "Suite", options: argparse.Namespace) -> dict[str, "Source"]:
    from longbench.sources import find_source

    given = options.tasks and [
        name.lower().removesuffix("_e") if suite is LONGBENCH_E else name for name in options.tasks
    ]
    tasks = chosen_names(f"task of {suite.name}", given or suite.tasks, suite.tasks)
    sources = {task: find_source(suite, task, options.data_dir) for task in tasks}
    found = {task: source for task, source in sources.items() if source is not None and source.is_file()}
    missing = [suite.data_files(task)[0] for task in tasks if task not in found]
    if missing and (given or len(missing) == len(tasks)):
        raise UsageError(f"{options.data_dir or suite.repository} has no {', '.join(missing)}.")
    if missing:
        logger.warning("%s has no %s, so these tasks are left out.", options.data_dir, ", ".join(missing))
    return found


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.runs.benchmark import Protocol
    from kv_lm_eval.suites.session import Session
    from longbench.prompting import Prompting, load_samples

    suite = SUITES[options.bench or LONGBENCH.name]
    if options.max_length is not None and options.max_length < 32:
        raise UsageError("--max_length should be at least 32.")
    session = Session(options)
    samples = [load_samples(suite, task, source, options.limit) for task, source in _sources(suite, options).items()]
    lengths = {name: getattr(options, name) for name in ("max_length", "max_new_tokens", "thinking_tokens")}
    prompting = Prompting(suite, session.engine, options.question == "seen", **lengths)
    tasks = [prompting.task(samples.pop(0)) for _ in range(len(samples))]  # each task's text is freed as it is done

    scoring = {"code_backend": options.code_backend or "difflib"}
    chosen = {"question": options.question, **scoring, **lengths}
    departures = {name: value for name, value in chosen.items() if value not in (None, "seen", "difflib")}
    session.run(Protocol(suite, {"question": options.question}, departures, scoring), tasks)


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score prediction folders, ours or the official tools'. Needs no model."""
    add = parser.add_argument
    add("--model", "--model_name", help="one experiment: its name under pred/ (default: all, with workbooks)")
    add("--data_dir", type=Path, help="the folder that holds pred/ (default: --output_dir)")
    add("--output_dir", type=Path, help="default: --data_dir, else the current folder")
    _add_benchmark_options(parser)
    add_report_options(parser)
    parser.set_defaults(run=_evaluate)


def _prediction_folder(suite: "Suite", folder: Path) -> PredictionFolder:
    tasks = {suite.prediction_file(task): task for task in suite.tasks}
    paths = sorted(folder.glob("[!.]*.jsonl"))
    for path in paths:
        if path.name not in tasks:
            raise UsageError(f"{path} is not named after a task of {suite.name}. Valid names: {', '.join(tasks)}.")
    return PredictionFolder(suite, folder.name, folder, {tasks[path.name]: path for path in paths})


def _prediction_folders(root: Path, bench: str | None, name: str | None) -> list[PredictionFolder]:
    suites = [SUITES[bench or LONGBENCH.name]] if bench or name else list(SUITES.values())
    found = [
        (suite, folder)
        for suite in suites
        for folder in sorted({path.parent for path in (root / suite.prediction_folder).glob("*/*.jsonl")})
    ]
    if not found:
        raise UsageError(f"No predictions in {root.resolve()}: expected {suites[0].prediction_folder}/<name>/.")
    chosen = [(suite, folder) for suite, folder in found if name is None or folder.name == Path(name).name]
    if not chosen:
        raise unknown_name("experiment", name, (folder.name for _, folder in found))
    return [_prediction_folder(suite, folder) for suite, folder in chosen]


def _evaluate(options: argparse.Namespace) -> None:
    from kv_lm_eval.report import write_reports
    from kv_lm_eval.suites.rescoring import score_folders

    root = options.data_dir or options.output_dir or Path()
    output_dir = options.output_dir or root
    folders = _prediction_folders(root, options.bench, options.model)
    scoring = {"code_backend": options.code_backend} if options.code_backend else {}
    summaries = score_folders(folders, scoring, root, output_dir, options)
    if options.model:
        print((output_dir / folders[0].path.relative_to(root) / "result.json").read_text(encoding="utf-8"))
    else:
        write_reports(summaries, output_dir, options.tolerance)
