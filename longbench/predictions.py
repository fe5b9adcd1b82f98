"""The official prediction folders: ours written from the store, and anyone's read for scoring."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Reference
from kv_lm_eval.runs.files import checked_row, digest, parse_json, read_jsonl, write_json, write_jsonl
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.study import Experiment, Outcome, Study
from longbench.suite import Suite

# Holds what the official rows cannot: the setting, and each row's sample and cache size. Official scorers skip it.
DETAILS = "experiment.json"
_DETAILS_SCHEMA = {"study": dict, "experiment": dict, "tasks": dict}


def write_predictions(suite: Suite, study: Study, output_dir: Path) -> None:
    for experiment in study.experiments:
        folder, tasks = output_dir / suite.prediction_folder / experiment.name, {}
        for task, references in study.references.items():
            done = {
                at: experiment.outcomes[task, at] for at in range(len(references)) if (task, at) in experiment.outcomes
            }
            if done:
                rows = (suite.prediction_row(outcome.output, references[at]) for at, outcome in done.items())
                write_jsonl(folder / suite.prediction_file(task), rows)
            tasks[task] = {
                "checksum": digest([outcome.output for outcome in done.values()]),
                "samples": list(done),
                "absent": {at: reference for at, reference in enumerate(references) if at not in done},
                "caches": [outcome.cache for outcome in done.values()],
                "unfinished": [at for at, outcome in done.items() if outcome.unfinished],
            }
        details = {
            "format": 1,
            "study": {name: getattr(study, name) for name in ("name", "model", "protocol", "scoring", "provenance")},
            "experiment": {name: getattr(experiment, name) for name in ("method", "parameters", "setting")},
            "tasks": tasks,
        }
        write_jsonl(folder / DETAILS, [details])
    write_results(suite, summarise(study), output_dir)


def official_result(suite: Suite, summary: Summary, experiment: Experiment) -> dict[str, Any]:
    cells = summary.cells[experiment.name]
    scores = ((column, cells[column.name].score) for column in summary.columns.detailed)
    return suite.official_result({column.name: score and round(score, column.decimals) for column, score in scores})


def write_results(suite: Suite, summary: Summary, output_dir: Path) -> None:
    for experiment in summary.study.experiments:
        path = output_dir / suite.prediction_folder / experiment.name / "result.json"
        write_json(path, official_result(suite, summary, experiment))


def _read_files(suite: Suite, folder: Path) -> dict[str, tuple[list[str], list[Reference]]]:
    tasks = {suite.prediction_file(task): task for task in suite.tasks}
    found = {}
    for path in sorted(folder.glob("[!.]*.jsonl")):
        if path.name not in tasks:
            raise UsageError(f"{path} is not named after a task of {suite.name}. Valid names: {', '.join(tasks)}.")
        with path.open("rb") as lines:
            rows = list(read_jsonl(lines, suite.prediction_schema, path))
        if rows:
            outputs = [row[suite.prediction_field] for _, row in rows]
            found[tasks[path.name]] = outputs, suite.references(tasks[path.name], rows, predicted=True)
    if not found and not (folder / DETAILS).is_file():
        raise UsageError(f"{folder} holds no predictions.")
    return found


def _read_experiment(suite: Suite, folder: Path) -> Study:
    """A study of one experiment. Without matching details, nothing is known about it but the folder's name."""
    files, path = _read_files(suite, folder), folder / DETAILS
    details = (
        checked_row(parse_json(path.read_bytes(), str(path)), _DETAILS_SCHEMA, str(path)) if path.is_file() else None
    )
    checksums = {task: facts["checksum"] for task, facts in details["tasks"].items()} if details else {}
    if details is None or any(checksums.get(task) != digest(outputs) for task, (outputs, _) in files.items()):
        outcomes = {(task, at): Outcome(text) for task, (texts, _) in files.items() for at, text in enumerate(texts)}
        references = {task: references for task, (_, references) in files.items()}
        experiments = [Experiment(folder.name, outcomes=outcomes)]
        return Study(suite, folder.name, folder.name, {}, {"code_backend": "difflib"}, references, {}, experiments)

    experiment = Experiment(folder.name, **details["experiment"])
    study = Study(suite, **details["study"], experiments=[experiment])
    for task, facts in details["tasks"].items():
        known = {int(at): reference for at, reference in facts["absent"].items()}
        if task in files:
            for at, cache, output, reference in zip(facts["samples"], facts["caches"], *files[task], strict=True):
                experiment.outcomes[task, at] = Outcome(output, cache, at in facts["unfinished"])
                known[at] = reference
        elif facts["samples"]:  # its file was deleted
            continue
        study.references[task] = [known[at] for at in sorted(known)]
    return study


def read_predictions(suite: Suite, folders: Iterable[Path], scoring: Mapping[str, Any]) -> list[Study]:
    """Experiments of one run come back as one study, so that they are paired with its dense one.

    `scoring` overrides the options that the experiments ran with.
    """
    studies: list[Study] = []
    for study in (_read_experiment(suite, folder) for folder in folders):
        shared = (
            each
            for each in studies
            if each.provenance and (each.name, each.provenance) == (study.name, study.provenance)
        )
        mates = (
            each
            for each in shared
            if all(each.references.get(task, own) == own for task, own in study.references.items())
        )
        if mate := next(mates, None):
            mate.experiments = sorted(mate.experiments + study.experiments, key=_table_order)
            mate.references |= study.references
        else:
            studies.append(study)
    return [
        replace(study, scoring={**study.scoring, **scoring}, protocol={**study.protocol, **scoring})
        for study in studies
    ]


def _table_order(experiment: Experiment) -> tuple[Any, ...]:
    size = experiment.setting.get("ratio") or -(experiment.setting.get("budget") or 0)
    return experiment.method != "dense", experiment.method, size
