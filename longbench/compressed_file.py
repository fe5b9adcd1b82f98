"""A data set's compressed rows under one method, and the settings that are stored beside them."""

import codecs
import hashlib
import io
import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kv_lm_eval.errors import UsageError
from kv_lm_eval.prompt import PromptBudget, PromptCompressor, PromptMethod
from kv_lm_eval.prompt.base import Chunked, Pruner
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.runs.files import Row, append_line, file_name, parse_json, read_json, replacing, write_json
from longbench.suite import Suite

FORMAT = 1
_SETTINGS = {"format": int, "model": str, "method": dict, "rows": list, "limited": bool}
_UNCOMPARABLE_SOURCE_LENGTH = 8  # of the hash that release 0.2.0 gave a user's code, which left out its imports
_SOURCE, _CHECKSUM = b', "source": ', b', "checksum": '
_OURS = ("method", "compressed_prompt", "actual_ratio", "more_budgets", "original_tokens", "scores", "processing_time")


def method_string(method: PromptMethod, budget: PromptBudget | None) -> str:
    sized = [str(budget)] if budget and isinstance(method, Chunked) else []
    return "_".join(map(file_name, [method.shown_name(), *method.name_parts(), *sized]))


def superseded(saved: Row, current: Row) -> bool:
    """Whether `saved` describes an earlier version of the same method, with the same parameters."""
    current = json.loads(json.dumps(current))
    shared = (saved.keys() & current.keys()) - {"method_version", "source"}
    if any(saved[name] != current[name] for name in shared):
        return False
    if saved.get("source") or current["source"]:  # a user's method
        return len(saved.get("source") or "") == _UNCOMPARABLE_SOURCE_LENGTH
    return saved["method_version"] < current["method_version"]


def source_fields(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in (*_OURS, "source", "budgets", "checksum")}


def with_texts(
    row: Row, compressor: PromptCompressor, context: Context, budgets: Sequence[PromptBudget]
) -> dict[str, Any]:
    """The row at other budgets, from its saved scores."""
    if context.ids != row["original_tokens"]:
        raise UsageError(f"The saved scores were made with another tokenizer than that of {compressor.model.name}.")
    scores = np.array([score for chunk in row["scores"] for score in chunk], np.float32)
    return row | text_fields(budgets, compressor.cut([context], [scores], budgets)[0])


def text_fields(budgets: Sequence[PromptBudget], results: Sequence[Any]) -> Row:
    first, *more = ({"compressed_prompt": each.text, "actual_ratio": each.actual_ratio} for each in results)
    labels = list(map(str, budgets))
    return first | {"more_budgets": dict(zip(labels[1:], more, strict=True)), "budgets": labels}


def _signature(body: bytes) -> bytes:
    return _CHECKSUM + f'"{hashlib.sha256(body).hexdigest()[:16]}"}}'.encode()


def _line(row: Row) -> bytes:
    """Its last fields can be checked and read without parsing the long ones."""
    last = {name: row[name] for name in ("source", "budgets")}
    ordered = {name: value for name, value in row.items() if name not in (*last, "checksum")} | last
    body = json.dumps(ordered, ensure_ascii=False).encode(errors="backslashreplace")[:-1]
    return body + _signature(body) + b"\n"


@dataclass(frozen=True)
class Saved:
    offset: int
    budgets: list[str]


@dataclass(frozen=True)
class CompressedFile:
    path: Path

    @classmethod
    def of(cls, folder: Path, suite: Suite, task: str, method: PromptMethod, budget: PromptBudget) -> "CompressedFile":
        """`folder` is the compressor's. Only a method without scores has a file per budget."""
        name = method_string(method, budget if isinstance(method, Pruner) else None)
        return cls(folder / suite.name / f"{task}{'_e' * suite.name.endswith('-e')}_{name}.jsonl")

    @property
    def settings_path(self) -> Path:
        return self.path.with_suffix(".json")

    def settings(self, expected: Mapping[str, Any]) -> Row:
        """Empty for a new file. It refuses a file that differs from `expected`, where None stands for unknown."""
        if not self.path.exists():
            return {}
        remedy = f"Give another --save_dir, or delete {shlex.quote(str(self.path))}."
        if not self.settings_path.is_file():
            raise UsageError(f"{self.settings_path} is missing, so the settings of its rows are unknown. {remedy}")
        where = str(self.settings_path)
        saved = read_json(self.settings_path, _SETTINGS)
        if saved["format"] > FORMAT:
            raise UsageError(f"{where} has format {saved['format']}, and this release reads up to {FORMAT}.")
        if "method" in expected and superseded(saved["method"], expected["method"]):
            made_by = "version {method_version} of {method}".format(**saved["method"])
            raise UsageError(
                f"{self.path} was made by {made_by}, in an earlier release. pred.py still reads it. {remedy}"
            )
        for name, value in json.loads(json.dumps(expected)).items():
            if None not in (value, saved.get(name)) and value != saved[name]:
                raise UsageError(f"{self.path} was made with {name} {saved[name]}, and this run has {value}. {remedy}")
        return saved

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        write_json(self.settings_path, {"format": FORMAT, **settings})

    def index(self) -> tuple[dict[str, Saved], int]:
        """The sound rows by the digest of their source row, and the number of all lines."""
        found: dict[str, Saved] = {}
        count = offset = 0
        with self.path.open("rb") if self.path.exists() else io.BytesIO() as lines:
            for line in lines:
                bare = line.removeprefix(codecs.BOM_UTF8).strip()
                body = bare.rpartition(_CHECKSUM)[0]
                if bare == body + _signature(body):
                    last = json.loads(b"{" + body[body.rindex(_SOURCE) + 1 :] + b"}")
                    found.setdefault(last["source"], Saved(offset, last["budgets"]))
                count, offset = count + 1, offset + len(line)
        return found, count

    def rows(self, saved: Iterable[Saved]) -> Iterator[Row]:
        with self.path.open("rb") as lines:
            for each in saved:
                lines.seek(each.offset)
                yield parse_json(lines.readline(), str(self.path))

    def append(self, row: Row) -> None:
        append_line(self.path, _line(row))

    def rewrite(self, rows: Iterable[Row]) -> None:
        with replacing(self.path) as temporary, temporary.open("wb") as file:
            file.writelines(map(_line, rows))
