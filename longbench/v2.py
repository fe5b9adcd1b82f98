"""LongBench v2 (Bai et al., 2024): multiple choice, without chain of thought."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Column, Columns, Reference
from kv_lm_eval.runs.files import Row, Schema, checked_row
from longbench import templates
from longbench.suite import Suite, TaskSpec

TASK = "longbench_v2"
_TEXTS = ("context", "question", "choice_A", "choice_B", "choice_C", "choice_D")
_GROUPS = {"difficulty": ("easy", "hard"), "length": ("short", "medium", "long")}
_LABELS = {"answer": tuple("ABCD"), **_GROUPS}


def chosen_letter(response: str) -> str | None:
    text = response.replace("*", "")
    found = re.search(r"The correct answer is \(([A-D])\)", text) or re.search(r"The correct answer is ([A-D])", text)
    return found[1] if found else None


def _follows_official_rule(row: Row) -> bool:
    """Otherwise the verdict came from a rule of the file's author, and it stands, as with the official scorer."""
    return "answer" in row and bool(row["judge"]) == (chosen_letter(row["response"]) == row["answer"])


class LongBenchV2(Suite):
    name = "longbench-v2"
    tasks = {TASK: TaskSpec(templates.V2, 128)}  # noqa: RUF012
    repository = "THUDM/LongBench-v2"
    max_length = 120_000
    row_schema: ClassVar[Schema] = dict.fromkeys([*_TEXTS, *_LABELS], str)
    prediction_folder = "pred_v2"
    prediction_schema: ClassVar[Schema] = dict.fromkeys(["response", *_LABELS], str)
    prediction_field = "response"

    def official_samples(self, task: str) -> int:
        return 503

    def data_files(self, task: str) -> Sequence[str]:
        return ["data.json", "data.jsonl"]

    def template_fields(self, task: str, row: Row, where: str) -> Mapping[str, str]:
        return {name: row[name].strip() for name in _TEXTS}

    def generation_options(self, task: str, tokenizer: Any) -> dict[str, Any]:
        return {"do_sample": True, "temperature": 0.1, "top_k": 0, "top_p": 1.0}

    def checked_prediction(self, row: Row, where: str) -> Row:
        """The official scorer reads only the verdict and the groups, so a row with a verdict needs no more."""
        if "judge" not in row:
            return super().checked_prediction(row, where)
        return checked_row(
            {"response": ""} | row, {"judge": bool | int, **dict.fromkeys(["response", *_GROUPS], str)}, where
        )

    def references(self, task: str, rows: Sequence[tuple[str, Row]], predicted: bool) -> list[Reference]:
        references: list[Reference] = []
        for where, row in rows:
            for name, allowed in _LABELS.items():
                if name in row and row[name] not in allowed:
                    raise UsageError(f"{where}: field {name!r} should be one of {', '.join(allowed)}.")
            reference = {name: row.get(name) for name in ("_id", "domain", "sub_domain", *_LABELS)}
            if predicted and "judge" in row and not _follows_official_rule(row):
                reference["judge"] = bool(row["judge"])
            references.append(reference)
        return references

    def prediction_row(self, output: str, reference: Reference) -> Row:
        letter = chosen_letter(output)
        return {**reference, "response": output, "pred": letter, "judge": letter == reference["answer"]}

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> float:
        return float(reference.get("judge", chosen_letter(output) == reference["answer"]))

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        def where(name: str, **wanted: str) -> Column:
            samples = [(TASK, at) for at, row in enumerate(references[TASK]) if wanted.items() <= row.items()]
            return Column(name, tuple(samples), decimals=1)

        groups = [where(value.title(), **{field: value}) for field, values in _GROUPS.items() for value in values]
        overall = where("Overall")
        return Columns([overall, *groups], [overall, *groups], overall)

    def official_result(self, scores: Mapping[str, float | None]) -> dict[str, Any]:
        return dict(scores)


LONGBENCH_V2 = LongBenchV2()
