"""RULER's folders: generated samples and predictions, in our layout, NVIDIA's or KVCache-Factory's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import Row, checked_row, read_json, write_json, write_jsonl
from kv_lm_eval.runs.prediction_folders import PredictionFolder, leave_out, row_files
from kv_lm_eval.runs.rows import find_rows, read_rows, rows_stem
from ruler_tasks.generators import GENERATORS
from ruler_tasks.scoring import RULER, task_name

_SAMPLES, _SOURCE = "validation.jsonl", "source.json"
_WHOLE = -1  # in place of a chunk's number
_SCHEMA = {"input": str, "outputs": list[str], "length": int, "answer_prefix": str | None}


@dataclass(frozen=True)
class TaskRows:
    task: str
    length: int
    rows: Iterable[Row]
    substitutes: list[str]
    tokenizer: str | None  # a fingerprint of the one that sized and wrapped the rows, where known


def write_samples(folder: Path, samples: TaskRows) -> Path:
    path = folder / str(samples.length) / samples.task / _SAMPLES
    if path.exists() and not path.with_name(_SOURCE).exists():
        raise UsageError(f"{path} holds samples from another generator. Move it, or give another --output_dir.")
    write_jsonl(path, samples.rows)
    write_json(path.with_name(_SOURCE), {"substitutes": samples.substitutes, "tokenizer": samples.tokenizer})
    return path


def _length_folder(folder: Path) -> Path | None:
    """Ours is <length>/; NVIDIA's are <length>/data/ and <length>/pred/."""
    folder = folder.absolute()
    place = folder.parent if folder.name in ("data", "pred") else folder
    return place if place.name.isdecimal() else None


def read_samples(root: Path, limit: int | None) -> list[TaskRows]:
    def rows(path: Path) -> Iterable[Row]:
        yield from (row for _, row in islice(read_rows(path, _SCHEMA), limit))

    found: dict[tuple[str, int], TaskRows] = {}
    files = (path for task in GENERATORS for path in root.glob(f"**/{task}/validation.*"))
    for task_folder in sorted({path.parent for path in files if rows_stem(path) == "validation"}):
        path = find_rows(task_folder, [_SAMPLES], task_folder.name)
        longest = max((row["length"] for row in rows(path)), default=None)  # this also checks every row
        if longest is None:
            raise UsageError(f"{path} has no rows.")
        folder, source = _length_folder(path.parents[1]), path.with_name(_SOURCE)
        task, length = path.parent.name, int(folder.name) if folder else 2 ** (longest - 1).bit_length()
        if (task, length) in found:
            raise UsageError(f"{root} holds {task} at length {length} twice. Give a folder with one set of samples.")
        facts = read_json(source) if source.is_file() else {"substitutes": []}
        found[task, length] = TaskRows(
            task,
            length,
            rows(path),
            checked_row(facts, {"substitutes": list}, str(source))["substitutes"],
            facts.get("tokenizer"),
        )
    if not found:
        raise UsageError(f"{root} holds no <task>/{_SAMPLES}. Write them with `python -m ruler_tasks generate`.")
    return sorted(found.values(), key=lambda each: each.length)


def find_predictions(root: Path) -> list[PredictionFolder]:
    """Every file that lies where predictions do is in one of the folders, or is named in a warning."""
    found: dict[tuple[Path, str], dict[str, list[Path]]] = {}  # by the experiment's folder and, if shared, its method

    def add(folder: Path, method: str, task: str, paths: list[Path]) -> None:
        length = _length_folder(folder)
        files = found.setdefault((length.parent if length else folder.absolute(), method), {})
        first = files.setdefault(task_name(task, int(length.name) if length else 0), paths)
        for path in paths if first is not paths else []:
            leave_out(path, f"{first[0]} holds that task")

    strays: list[Path] = []
    for folder in sorted([root, *root.glob("**/*/")]):
        paths = row_files(folder)
        if folder.name in GENERATORS and not any(map(RULER.task_of, paths)):  # KVCache-Factory's <task>/<Method>.json
            for path in paths:
                if path.suffix == ".json":
                    add(folder.parent, path.stem, folder.name, [path])
                else:
                    leave_out(path, "it is not named <Method>.json")
        elif _length_folder(folder) or any(map(RULER.task_of, paths)):
            for task, parts in _task_files(paths).items():
                add(folder, "", task, parts)
        else:
            strays += paths
    for path in strays:
        length = _length_folder(path.parent.parent)
        if length and (length.parent, path.stem) in found:
            leave_out(path, f"{path.parent.name} is no task of RULER")
    if not found:
        raise UsageError(f"{root} holds no predictions: expected files such as <length>/niah_single_1.jsonl.")

    models = {folder: (folder.parent if folder.name == "synthetic" else folder).name for folder, _ in found}
    if len(set(models.values())) < len(models):
        models = {folder: str(folder) for folder in models}
    return [
        PredictionFolder(RULER, "_".join(filter(None, [models[folder], method])), folder, files, is_shared=bool(method))
        for (folder, method), files in found.items()
    ]


def _task_files(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Each task's file, or its chunks in order. As in NVIDIA's scorer, chunks take the place of a whole file."""
    parts: dict[str, dict[int, Path]] = {}
    for path in sorted(paths, key=lambda path: path.suffix != ".jsonl"):
        task = RULER.task_of(path)
        if task is None:
            leave_out(path, "it is not named after a task of RULER")
            continue
        chunk = str(rows_stem(path)).removeprefix(task).removeprefix("-")
        first = parts.setdefault(task, {}).setdefault(int(chunk) if chunk else _WHOLE, path)
        if first != path:
            leave_out(path, f"{first.name} holds the same part")
    for own in parts.values():
        if _WHOLE in own and len(own) > 1:
            leave_out(own.pop(_WHOLE), "its task also has chunks")
    return {task: [own[number] for number in sorted(own)] for task, own in parts.items()}
