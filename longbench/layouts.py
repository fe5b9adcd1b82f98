"""Finds prediction files: ours, those of the official tools, and KVCache-Factory's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import opened
from kv_lm_eval.runs.prediction_folders import PredictionFolder, leave_out, row_files
from kv_lm_eval.runs.rows import rows_stem
from longbench.infinite import INFINITEBENCH
from longbench.suite import Suite
from longbench.v1 import LongBench
from longbench.v2 import LONGBENCH_V2, TASK

_SNIFFED_BYTES = 2**22  # more than a row of v2, with most of its context


def find_folders(root: Path, suites: Sequence[Suite]) -> list[PredictionFolder]:
    """Every file that lies where predictions do is in one of the folders, or is named in a warning."""
    folders: list[PredictionFolder] = []
    for suite in suites:
        folders += _task_folders(root, suite)
    if LONGBENCH_V2 in suites:
        folders += _v2_files(root)
    if isinstance(suites[0], LongBench):  # KVCache-Factory's files do not say whether they are LongBench-E's
        folders += _factory_folders(root, suites[0])
    by_name: dict[tuple[str, str], PredictionFolder] = {}
    for folder in (folder for folder in folders if folder.files):
        first = by_name.setdefault((folder.benchmark.name, folder.name), folder)
        if first is not folder:
            raise UsageError(f"{first.path} and {folder.path} both give the name {folder.name}. Rename one.")
    return list(by_name.values())


def _task_folders(root: Path, suite: Suite) -> Iterator[PredictionFolder]:
    """A folder per experiment, with a file per task."""
    paths = sorted((root / suite.prediction_folder).glob("[!.]*"))
    if suite is INFINITEBENCH:
        paths += sorted({file.parent for place in ("*", "results/*") for file in root.glob(f"{place}/preds_*")})
    for path in paths:
        if path.is_dir():
            yield PredictionFolder(suite, path.name, path, _task_files(path, suite))
    for path in row_files(root / suite.prediction_folder):
        leave_out(path, "it lies in no experiment's folder")
    for path in sorted(root.glob(f"*_pred/{suite.name}_*/result")):
        compressor = path.parents[1].name.removesuffix("_pred")
        yield PredictionFolder(suite, f"{compressor}_{path.parent.name}", path, _task_files(path, suite), compressor)


def _task_files(folder: Path, suite: Suite) -> dict[str, list[Path]]:
    candidates: dict[str, list[Path]] = {}
    for path in row_files(folder):
        if task := suite.task_of(path):
            candidates.setdefault(task, []).append(path)
        else:
            leave_out(path, f"it is not named after a task of {suite.name}")
    files = {}
    for task, paths in candidates.items():
        official = [path for path in paths if path.name in (suite.prediction_file(task), f"{task}.jsonl")]
        if not official and len(paths) > 1:
            raise UsageError(f"{task} could be {paths[0]} or {paths[1]}. Keep one of them there.")
        files[task] = (official or paths)[:1]
        for path in paths:
            if path not in files[task]:
                leave_out(path, f"{files[task][0].name} holds that task")
    return files


def _v2_files(root: Path) -> Iterator[PredictionFolder]:
    """LongBench v2's own results/<name>.jsonl."""
    for path in [*row_files(root), *row_files(root / "results")]:
        with opened(path) as file:
            start = file.read(_SNIFFED_BYTES)
        if b'"judge"' in start and b'"difficulty"' in start:
            yield PredictionFolder(LONGBENCH_V2, str(rows_stem(path)), path, {TASK: [path]}, is_shared=True)
        elif path.parent.absolute().name == "results":
            leave_out(path, "it lacks LongBench v2's fields 'judge' and 'difficulty'")


def _factory_folders(root: Path, suite: Suite) -> Iterator[PredictionFolder]:
    """<model>/<task>/<Method>.json. The root is a model's folder, or up to two above it."""
    folders: dict[tuple[Path, str], PredictionFolder] = {}
    for place in ("", "*/", "*/*/"):
        for path in (path for task in suite.tasks for path in sorted(root.glob(f"{place}{task}/*.json"))):
            model, task, method = path.parents[1], path.parent.name, path.stem
            if path not in row_files(path.parent):
                continue
            name = "_".join([*(model.relative_to(root).parts or [root.resolve().name]), method])
            folders.setdefault((model, method), PredictionFolder(suite, name, model, is_shared=True))
            folders[model, method].files[task] = [path]
    for model in sorted({model for model, _ in folders}):
        for path in (path for folder in sorted(model.glob("[!.]*/")) for path in row_files(folder)):
            is_method_file = path.suffix == ".json" and (model, path.stem) in folders
            if path.parent.name in suite.tasks and not is_method_file:
                leave_out(path, "it is not named <Method>.json")
            elif path.parent.name not in suite.tasks and is_method_file:
                leave_out(path, f"{path.parent.name} is no task of {suite.name}")
    yield from folders.values()
