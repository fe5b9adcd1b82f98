"""RULER's folders: generated samples and predictions, in our layout or NVIDIA's."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import Row, checked_row, read_json, write_json, write_jsonl
from kv_lm_eval.runs.predictions import PredictionFolder
from kv_lm_eval.runs.rows import find_rows, read_rows, rows_stem
from ruler_tasks.generators import GENERATORS
from ruler_tasks.scoring import RULER, task_name

_SAMPLES, _SOURCE = "validation.jsonl", "source.json"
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
    experiments: dict[Path, dict[str, Path]] = {}
    for path in sorted(path for task in GENERATORS for path in root.glob(f"**/{task}.jsonl")):
        folder = _length_folder(path.parent)
        files = experiments.setdefault(folder.parent if folder else path.parent.absolute(), {})
        files[task_name(path.stem, int(folder.name) if folder else 0)] = path
    if not experiments:
        raise UsageError(f"{root} holds no predictions: expected files such as <length>/niah_single_1.jsonl.")
    names = {folder: (folder.parent if folder.name == "synthetic" else folder).name for folder in experiments}
    if len(set(names.values())) < len(names):
        names = {folder: str(folder) for folder in experiments}
    return [PredictionFolder(RULER, names[folder], folder, files) for folder, files in experiments.items()]
