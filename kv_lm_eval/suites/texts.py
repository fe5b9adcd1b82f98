"""Running text for perplexity: WikiText-2, C4, PG-19 or the user's own."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.downloads import hub_rows
from kv_lm_eval.runs.files import COMPRESSIONS, find_data, read_prose, read_text
from kv_lm_eval.runs.rows import find_rows, read_texts, rows_stem

DATASETS = ("wikitext2", "c4", "pg19")
_HUB: dict[str, tuple[str, dict[str, Any]]] = {
    "wikitext2": ("Salesforce/wikitext", {"name": "wikitext-2-raw-v1", "split": "test"}),
    "c4": (
        "allenai/c4",
        {"data_files": {"validation": "en/c4-validation.00000-of-00008.json.gz"}, "split": "validation"},
    ),
    "pg19": ("emozilla/pg19-test", {"split": "test"}),  # DeepMind's own repository needs a loading script
}


def _from_hub(dataset: str) -> Iterator[str]:
    repository, part = _HUB[dataset]
    return (row["text"] for row in hub_rows(repository, **part))


def without_gutenberg_frame(text: str) -> str:
    text = re.split(r"(?m)^\*\*\* ?START OF.*\n", text, maxsplit=1)[-1]
    return re.split(r"(?m)^\*\*\* ?END OF", text, maxsplit=1)[0].strip()


def books(data_dir: Path | None) -> Iterator[str]:
    if data_dir is None:
        return _from_hub("pg19")
    paths = sorted(data_dir.glob("pg19/[!.]*.txt")) or sorted(data_dir.glob("[!.]*.txt"))
    if paths:
        return (without_gutenberg_frame(read_text(path)) for path in paths)
    with suppress(MissingDataError):
        return map(without_gutenberg_frame, read_texts(find_rows(data_dir, ["pg19.jsonl"], "PG-19")))
    raise UsageError(f"{data_dir} holds no .txt books, and no pg19.jsonl.")


def from_file(path: Path) -> Iterator[str]:
    if rows_stem(path):
        yield from read_texts(path)
    else:
        yield read_prose(path)


def documents(dataset: str, data_dir: Path | None) -> Iterable[str]:
    """`dataset` is a name or a file."""
    name = dataset.lower()
    if name not in DATASETS:
        if not Path(dataset).is_file():
            raise UsageError(f"--dataset {dataset} is neither a file nor one of {', '.join(DATASETS)}.")
        return from_file(Path(dataset))
    if data_dir is None:
        return _from_hub(name)
    if name == "pg19":
        return books(data_dir)
    if name == "c4":
        return from_file(find_rows(data_dir, ["c4/validation.jsonl", "validation.jsonl"], "C4"))
    names = [f"wiki.test.raw{suffix}" for suffix in ("", *COMPRESSIONS)]
    # The hub has a row per line, and an empty row for a blank one.
    lines = re.findall(r".*\n|.+", read_text(find_data(data_dir, names, "WikiText-2")))
    return [line if line.strip() else "" for line in lines]
