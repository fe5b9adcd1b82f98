"""LongBench and LongBench-E (Bai et al., 2024)."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Column, Columns, Reference, task_column
from kv_lm_eval.runs.downloads import longbench_file
from kv_lm_eval.runs.files import Row, Schema, checked_row
from longbench import metrics, templates
from longbench.suite import Suite, TaskSpec


@dataclass(frozen=True)
class _Task:
    category: str
    metric: Callable[..., float]
    new_tokens: int
    in_e: bool = False
    chinese: bool = False


SINGLE, MULTI, SUMMARY = "Single-Document QA", "Multi-Document QA", "Summarization"
FEW_SHOT, SYNTHETIC, CODE = "Few-shot Learning", "Synthetic", "Code"
TASKS = {
    "narrativeqa": _Task(SINGLE, metrics.f1, 128),
    "qasper": _Task(SINGLE, metrics.f1, 128, in_e=True),
    "multifieldqa_en": _Task(SINGLE, metrics.f1, 64, in_e=True),
    "multifieldqa_zh": _Task(SINGLE, metrics.f1_zh, 64, chinese=True),
    "hotpotqa": _Task(MULTI, metrics.f1, 32, in_e=True),
    "2wikimqa": _Task(MULTI, metrics.f1, 32, in_e=True),
    "musique": _Task(MULTI, metrics.f1, 32),
    "dureader": _Task(MULTI, metrics.rouge_l_zh, 128, chinese=True),
    "gov_report": _Task(SUMMARY, metrics.rouge_l, 512, in_e=True),
    "qmsum": _Task(SUMMARY, metrics.rouge_l, 512),
    "multi_news": _Task(SUMMARY, metrics.rouge_l, 512, in_e=True),
    "vcsum": _Task(SUMMARY, metrics.rouge_l_zh, 512, chinese=True),
    "trec": _Task(FEW_SHOT, metrics.classification, 64, in_e=True),
    "triviaqa": _Task(FEW_SHOT, metrics.f1, 32, in_e=True),
    "samsum": _Task(FEW_SHOT, metrics.rouge_l, 128, in_e=True),
    "lsht": _Task(FEW_SHOT, metrics.classification, 64, chinese=True),
    "passage_count": _Task(SYNTHETIC, metrics.count, 32, in_e=True),
    "passage_retrieval_en": _Task(SYNTHETIC, metrics.retrieval, 32, in_e=True),
    "passage_retrieval_zh": _Task(SYNTHETIC, metrics.retrieval, 32, chinese=True),
    "lcc": _Task(CODE, metrics.code_similarity, 64, in_e=True),
    "repobench-p": _Task(CODE, metrics.code_similarity, 64, in_e=True),
}
BUCKETS = ("0-4k", "4-8k", "8k+")


def _specs(names: Sequence[str]) -> dict[str, TaskSpec]:
    raw = (FEW_SHOT, CODE)  # these tasks get no chat template
    return {
        name: TaskSpec(templates.V1[name], TASKS[name].new_tokens, TASKS[name].category not in raw) for name in names
    }


def _categories(tasks: Mapping[str, Column]) -> list[Column]:
    present = dict.fromkeys(TASKS[task].category for task in tasks)
    return [
        Column(name, parts=tuple(tasks[task] for task in tasks if TASKS[task].category == name)) for name in present
    ]


class LongBench(Suite):
    name = "longbench"
    tasks = _specs(list(TASKS))
    repository = "THUDM/LongBench"
    row_schema: ClassVar[Schema] = {
        "input": str,
        "context": str,
        "answers": list[str | int],
        "all_classes": list | str | None,  # so that a CSV cell becomes a list
    }
    prediction_folder = "pred"
    prediction_schema: ClassVar[Schema] = {"pred": str, "answers": list}  # with none, a row scores 0

    def official_samples(self, task: str) -> int | None:
        return {"multifieldqa_en": 150, "lcc": 500, "repobench-p": 500}.get(task, 200)

    def download(self, name: str) -> zipfile.Path:
        return longbench_file(name)

    def generation_options(self, task: str, tokenizer: Any) -> dict[str, Any]:
        if task != "samsum":
            return {}
        newline = tokenizer.encode("\n", add_special_tokens=False)[-1]
        return {"min_new_tokens": 1, "stop_token_ids": [newline]}

    def references(self, task: str, rows: Sequence[tuple[str, Row]], predicted: bool) -> list[Reference]:
        classes = None
        if TASKS[task].metric is metrics.classification:  # the last row's classes serve the whole file
            classes = checked_row(rows[-1][1], {"all_classes": list[str]}, rows[-1][0])["all_classes"]
        references: list[Reference] = []
        for where, row in rows:
            if row["answers"]:
                checked_row(row, {"answers": list[str | int]}, where)
            answers = [str(answer) for answer in row["answers"]]
            if TASKS[task].metric is metrics.retrieval and not all(map(metrics.paragraph_number, answers)):
                raise UsageError(f"{where}: an answer should name a paragraph, as in 'Paragraph 7'.")
            references.append({"answers": answers, "all_classes": classes, "length": row.get("length")})
        return references

    def score(self, task: str, output: str, reference: Reference, options: Mapping[str, Any]) -> float:
        metric = TASKS[task].metric
        if TASKS[task].category == FEW_SHOT:
            output = output.lstrip("\n").split("\n")[0]
        extra = {metrics.classification: [reference["all_classes"]], metrics.code_similarity: [options["code_backend"]]}
        scores = [metric(output, answer, *extra.get(metric, [])) for answer in reference["answers"]]
        return max(scores, default=0.0)

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        tasks = {task: task_column(task, references[task]) for task in TASKS if task in references}
        everything = Column("All", parts=tuple(tasks.values()))
        english = [task for task in TASKS if not TASKS[task].chinese]
        chinese = [task for task in TASKS if TASKS[task].chinese or TASKS[task].category == CODE]
        published = []
        if tasks.keys() >= set(english):
            published.append(
                Column("English, mean of 16 tasks", parts=tuple(tasks[task] for task in english), only_whole=True)
            )
        for language, names in (("English", english), ("Chinese", chinese)):
            if tasks.keys() >= set(names):
                parts = _categories({task: tasks[task] for task in names})
                published.append(Column(f"{language}, mean of categories", parts=tuple(parts), only_whole=True))
        return Columns(list(tasks.values()), [*_categories(tasks), everything, *published], everything)


class LongBenchE(LongBench):
    name = "longbench-e"
    tasks = _specs([name for name, task in TASKS.items() if task.in_e])
    row_schema: ClassVar[Schema] = {**LongBench.row_schema, "length": int | float}
    prediction_folder = "pred_e"
    prediction_schema: ClassVar[Schema] = {**LongBench.prediction_schema, "length": int | float}

    def official_samples(self, task: str) -> int | None:
        return None

    def data_files(self, task: str) -> Sequence[str]:
        return [f"{task}_e.jsonl"]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        tasks = {}
        for task in (task for task in self.tasks if task in references):
            places = [min(int(reference["length"] // 4000), 2) for reference in references[task]]
            buckets = [
                Column(f"{task}_{name}", tuple((task, index) for index, place in enumerate(places) if place == bucket))
                for bucket, name in enumerate(BUCKETS)
            ]
            tasks[task] = Column(f"{task}_avg", parts=tuple(buckets))
        everything = Column("All", parts=tuple(tasks.values()))
        by_length = [
            Column(name, parts=tuple(task.parts[at] for task in tasks.values())) for at, name in enumerate(BUCKETS)
        ]
        detailed = [column for task in tasks.values() for column in (*task.parts, task)]
        return Columns(detailed, [*_categories(tasks), everything, *by_length], everything)

    def official_result(self, scores: Mapping[str, float | None]) -> dict[str, Any]:
        present = (task for task in self.tasks if scores.get(f"{task}_avg") is not None)
        return {task: {bucket: scores[f"{task}_{bucket}"] for bucket in BUCKETS} for task in present}


LONGBENCH, LONGBENCH_E = LongBench(), LongBenchE()
