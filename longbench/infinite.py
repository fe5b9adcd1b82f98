"""InfiniteBench (Zhang et al., 2024): its twelve tasks and their scoring rules."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Column, Columns, Reference, task_column
from kv_lm_eval.runs.files import Row, Schema, checked_row
from longbench import metrics, templates
from longbench.suite import Suite, TaskSpec

_LETTERS = ("A", "B", "C", "D")
_CHOICE_TASKS = ("longbook_choice_eng", "code_debug")
_WORD_BREAKS = r"""[\n:"'.,?!{}]"""


def _words(text: str, breaks: str = _WORD_BREAKS) -> list[str]:
    return re.sub(breaks, " ", text).split()


def _first_digits(prediction: str, gold: list[Any]) -> float:
    return re.findall("[0-9]+", prediction)[:1] == [str(gold[0])]


def _last_integer(prediction: str, gold: list[Any]) -> float:
    try:
        return int(_words(prediction, r"""[\n.`'":]""")[-1]) == int(gold[0])
    except (IndexError, ValueError):
        return 0


def _first_number(prediction: str, gold: list[Any]) -> float:
    return [float(number) for number in re.findall(r"\d+\.\d+|\d+", prediction)[:1]] == [float(gold[0])]


def _leading_values(prediction: str, gold: list[Any]) -> float:
    pairs = zip(re.findall("[0-9]+", prediction), gold, strict=False)
    return len(list(takewhile(lambda pair: float(pair[0]) == float(pair[1]), pairs))) / len(gold)


def _after_marker(text: str, markers: Sequence[str], gold: list[str]) -> bool | None:
    """The first marker found decides, by what stands one character after it."""
    marker = next((marker for marker in markers if marker in text), None)
    return None if marker is None else text.partition(marker)[2][1:].startswith(tuple(gold))


def _book_choice(prediction: str, gold: list[str]) -> float:
    text = prediction.strip()
    if text.startswith(_LETTERS):
        return text[0] in gold
    if text in gold:
        return 1
    text = re.sub(r"""[ \n"'.,?!{}]+""", " ", text)
    verdict = _after_marker(text, ["answer is:", "answer:", "answer is", "option is"], gold)
    return next((word in gold for word in text.split() if word in "ABCD"), False) if verdict is None else verdict


def _code_choice(prediction: str, gold: list[str]) -> float:
    text = prediction.strip()
    if text.startswith((f"{gold[1]}.", f"{gold[1]}:")):
        return 1
    text = re.sub(r"""(?:[ \n`'"*-]|[Oo]ption)+""", " ", text)
    return bool(_after_marker(text, ["answer is:", "is:", "answer:"], gold))


def _summary(prediction: str, gold: list[Any]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return max(RougeScorer(["rougeLsum"]).score(str(each), prediction)["rougeLsum"].fmeasure for each in gold)


def _character_f1(prediction: str, gold: list[Any]) -> float:
    return max(metrics.overlap_f1(metrics.bare_chinese(prediction), metrics.bare_chinese(str(each))) for each in gold)


# Each task's new tokens, and its rule for a prediction and the list of gold answers.
_TASKS: dict[str, tuple[int, Callable[[str, list[Any]], float]]] = {
    "passkey": (6, _first_digits),
    "number_string": (12, _first_digits),
    "kv_retrieval": (50, lambda prediction, gold: str(gold[0]) in _words(prediction)),
    "longdialogue_qa_eng": (40, lambda prediction, gold: gold[0] in _words(prediction.upper())),
    "longbook_sum_eng": (1200, _summary),
    "longbook_qa_eng": (40, lambda prediction, gold: max(metrics.f1(prediction, str(each)) for each in gold)),
    "longbook_qa_chn": (40, _character_f1),
    "longbook_choice_eng": (40, _book_choice),
    "code_debug": (5, _code_choice),
    "code_run": (5, _last_integer),
    "math_find": (3, _first_number),
    "math_calc": (30000, _leading_values),
}


def _as_list(answer: Any) -> list[Any]:
    while isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    return answer if isinstance(answer, list) else [answer]


def _options(row: Row, where: str) -> list[str]:
    options = checked_row(row, {"options": list[str]}, where)["options"]
    if len(options) != len(_LETTERS):
        raise UsageError(f"{where}: field 'options' should hold four choices.")
    return options


def _found(pattern: str, row: Row, where: str) -> str:
    if found := re.search(pattern, row["input"]):
        return found[0]
    raise UsageError(f"{where}: field 'input' should contain a match of {pattern}.")


def _gold(task: str, where: str, row: Row, predicted: bool) -> Any:
    answer = row["ground_truth" if predicted else "answer"]
    gold = _as_list(answer)
    if not gold or not all(isinstance(each, str | int | float) for each in gold):
        raise UsageError(f"{where}: the answer should be text or a number, or a list of them.")
    if task in ("code_run", "math_find", "math_calc") and not all(re.fullmatch(r"-?\d+(\.\d+)?", str(x)) for x in gold):
        raise UsageError(f"{where}: the answer should be a number.")
    if task not in _CHOICE_TASKS or (len(gold) == 2 and isinstance(gold[0], str) and gold[1] in _LETTERS):
        return answer
    if predicted or gold[0] not in _options(row, where):
        raise UsageError(f"{where}: the answer should be one of the options{', and its letter' * predicted}.")
    return [gold[0], _LETTERS[row["options"].index(gold[0])]]


class InfiniteBench(Suite):
    name = "infinitebench"
    tasks = {name: TaskSpec(templates.INFINITEBENCH[name], new, chat=False) for name, (new, _) in _TASKS.items()}  # noqa: RUF012
    repository = "xinrongzhang2022/InfiniteBench"
    max_length = 128 * 1024
    row_schema: ClassVar[Schema] = {
        "context": str,
        "input": str,
        "answer": list | str | int | float,
        "options": list | str | None,  # so that a CSV cell becomes a list
    }
    prediction_folder = "pred_infinitebench"
    prediction_schema: ClassVar[Schema] = {"prediction": str, "ground_truth": list | str | int | float}
    prediction_aliases: ClassVar[Mapping[str, str]] = {"prediction": "pred", "ground_truth": "label"}
    prediction_field = "prediction"

    def prediction_file(self, task: str) -> str:
        return f"preds_{task}.jsonl"

    def template_fields(self, task: str, row: Row, where: str) -> Mapping[str, str]:
        if task in _CHOICE_TASKS:
            lines = (f"{letter}. {option}" for letter, option in zip(_LETTERS, _options(row, where), strict=True))
            return row | {"opts": "\n".join(lines)}
        if task == "code_run":
            call = _found(r"func_[0-9]+\(-?[0-9]+\)", row, where)
            return row | {"call": call, "func": call.partition("(")[0]}
        if task == "math_find":
            return row | {"target": _found("The .+ of", row, where).lower()[:-3]}
        return row

    def references(self, task: str, rows: Sequence[tuple[str, Row]], predicted: bool) -> list[Reference]:
        return [{"id": row.get("id"), "ground_truth": _gold(task, where, row, predicted)} for where, row in rows]

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> float:
        return float(_TASKS[task][1](output, _as_list(reference["ground_truth"])))

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        tasks = [task_column(task, references[task]) for task in self.tasks if task in references]
        everything = Column("All", parts=tuple(tasks))
        return Columns(tasks, [*tasks, everything], everything)


INFINITEBENCH = InfiniteBench()
