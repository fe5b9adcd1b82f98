"""`kv-eval longbench`, `pred.py` and `eval.py`."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.suites.options import (
    add_question_option,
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
    add_question_option(parser)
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
    missing = [suite.data_files(task)[0] for task, source in sources.items() if source is None]
    if missing and (given or len(missing) == len(tasks)):
        raise UsageError(f"{options.data_dir or suite.repository} has no {', '.join(missing)}.")
    if missing:
        logger.warning("%s has no %s, so these tasks are left out.", options.data_dir, ", ".join(missing))
    return {task: source for task, source in sources.items() if source is not None}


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
    for summary in session.run(Protocol(suite, {"question": options.question}, departures, scoring), tasks):
        print("\nPredictions:")
        for experiment in summary.study.experiments:
            print(f"  {options.output_dir / suite.prediction_folder / experiment.name}")


def evaluate(parser: argparse.ArgumentParser) -> None:
    """Score prediction folders, ours or the official tools'. Needs no model."""
    add = parser.add_argument
    add("--model", "--model_name", help="one experiment: its name under pred/ (default: all, with workbooks)")
    add("--data_dir", type=Path, help="the folder that holds pred/ (default: --output_dir)")
    add("--output_dir", type=Path, help="default: --data_dir, else the current folder")
    _add_benchmark_options(parser)
    add_report_options(parser)
    parser.set_defaults(run=_evaluate)


def _prediction_folders(root: Path, bench: str | None, name: str | None) -> dict["Suite", list[Path]]:
    suites = [SUITES[bench or LONGBENCH.name]] if bench or name else SUITES.values()
    found: dict[Suite, list[Path]] = {
        suite: sorted({path.parent for path in (root / suite.prediction_folder).glob("*/*.json*")}) for suite in suites
    }
    if not any(found.values()):
        raise UsageError(f"No predictions in {root.resolve()}: expected {next(iter(found)).prediction_folder}/<name>/.")
    if name is None:
        return found
    [(suite, folders)] = found.items()
    if chosen := [folder for folder in folders if folder.name == Path(name).name]:
        return {suite: chosen}
    raise unknown_name("experiment", name, (folder.name for folder in folders))


def _evaluate(options: argparse.Namespace) -> None:
    from kv_lm_eval.report import print_tables, write_reports, write_table_json
    from kv_lm_eval.runs.scoring import Scorer
    from kv_lm_eval.runs.statistics import summarise
    from kv_lm_eval.runs.store import Store
    from longbench.predictions import official_result, read_predictions, write_results

    root, output_dir = (
        options.data_dir or options.output_dir or Path(),
        options.output_dir or options.data_dir or Path(),
    )
    scoring = {"code_backend": options.code_backend} if options.code_backend else {}
    folders = _prediction_folders(root, options.bench, options.model)
    studies = [study for suite in folders for study in read_predictions(suite, folders[suite], scoring)]
    with Scorer(Store(output_dir)) as scorer:
        scorer.score(studies)
    summaries = [summarise(study) for study in studies]
    for summary in summaries:
        write_results(SUITES[summary.study.benchmark.name], summary, output_dir)
    print_tables(summaries, options.tolerance)
    if options.output_file:
        write_table_json(summaries, options.output_file, options.tolerance)
    if options.model:
        print(json.dumps(official_result(next(iter(folders)), summaries[0], studies[0].experiments[0]), indent=4))
    else:
        write_reports(summaries, output_dir, options.tolerance)
