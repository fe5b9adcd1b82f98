"""`kv-eval summarize`: XSUM, CNN/DailyMail and GovReport."""

import argparse
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kv_lm_eval.errors import TooLargeError, UsageError
from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Protocol, Reference, Scale, task_column
from kv_lm_eval.runs.comparison import Comparison
from kv_lm_eval.runs.downloads import hub_rows, longbench_file
from kv_lm_eval.runs.files import Row, digest, encodable, write_text
from kv_lm_eval.runs.prompts import Keep, Prompt, Task, Text
from kv_lm_eval.runs.rows import FORMATS, find_rows, read_rows
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import NonNegativeInt, PositiveInt

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.runs.statistics import Summary

ROUGES = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL", "ROUGE-Lsum": "rougeLsum"}
DATA_DIR_HELP = f"a folder with a file named as the data set, in {FORMATS} (default: the Hugging Face hub)"
_SUMMARIES, _TIMING = "summaries", "timing"


@dataclass(frozen=True)
class Dataset:
    text: str
    summary: str
    opening: str
    prompt_tokens: int
    new_tokens: int


DATASETS = {
    "xsum": Dataset("document", "summary", "Summarize this article in one short sentence.\n\nArticle:\n", 512, 64),
    "cnn_dailymail": Dataset(
        "article", "highlights", "Summarize this news article in 3-5 concise sentences.\n\nArticle:\n", 1024, 64
    ),
    "gov_report": Dataset(
        "context", "answers", "Write a concise abstract of this government report.\n\nReport:\n", 4096, 512
    ),
}


def dataset_rows(name: str, data_dir: Path | None) -> Iterator[Row]:
    dataset = DATASETS[name]
    if data_dir is None and name != "gov_report":
        repository, part = ("EdinburghNLP/xsum", {}) if name == "xsum" else ("abisee/cnn_dailymail", {"name": "3.0.0"})
        for row in hub_rows(repository, split="test", **part):
            yield {field: row[field] for field in (dataset.text, dataset.summary)}
        return
    path = longbench_file(f"{name}.jsonl") if data_dir is None else find_rows(data_dir, [f"{name}.jsonl"], name)
    schema = {dataset.text: str, dataset.summary: list[str] if name == "gov_report" else str}
    for _, row in read_rows(path, schema):
        yield {field: row[field] for field in schema}


def summary_prompt(dataset: Dataset, row: Row, tokenizer: Any, length: int, question_seen: bool) -> Prompt:
    """Only the text is cut, so the cue at the end stays."""
    text = encodable(row[dataset.text])
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = [end for _, end in encoded["offset_mapping"]]
    kept = min(len(ends), length)
    while kept >= 0:
        context = dataset.opening + (text if kept == len(ends) else text[: ends[kept - 1]] if kept else "")
        prompt = Text(context + "\n\nSummary:", len(context)).encode(tokenizer, question_seen)
        if len(prompt.tokens) <= length:
            summary = row[dataset.summary]
            return replace(
                prompt,
                reference={"summary": summary if isinstance(summary, str) else summary[0]},
                truncated=kept < len(ends),
            )
        kept -= len(prompt.tokens) - length
    raise UsageError(f"{length} tokens cannot hold the instruction.")


def time_alone(
    engine: "Engine",
    prompts: Sequence[Prompt],
    settings: Sequence["Setting"],
    keep: Keep,
    hardware: Any,
    **options: Any,
) -> None:
    """A sweep's forks share their work, so a setting's speed needs a run of its own. A simulated one has none."""
    unfit: dict[int, int] = {}
    kind = TooLargeError
    for column, setting in enumerate(settings):
        warm = False
        for index, prompt in enumerate(prompts):
            try:
                if not warm:
                    engine.generate([prompt.request()], [setting], max_new_tokens=2)
                    warm = True
                start = time.perf_counter()
                [[answer]] = engine.generate([prompt.request()], [setting], **options)
            except TooLargeError as error:  # the others are timed first
                unfit[index], kind = len(prompt.tokens), type(error)
                continue
            seconds = math.nan if setting.recoder else time.perf_counter() - start
            keep(index, column, {"output": [seconds, len(answer.tokens)], "cache": vars(answer.cache)})
    if unfit:
        raise kind(unfit)


def _number(place: int, scale: float = 100) -> Any:
    return lambda means: scale * means[..., place]


class Summarize(Benchmark):
    name = "summarize"

    def score(self, task: str, output: Any, reference: Reference, options: Mapping[str, Any]) -> list[float]:
        if task == _TIMING:
            return output
        from rouge_score.rouge_scorer import RougeScorer

        scores = RougeScorer(list(ROUGES.values())).score(reference["summary"], output)
        return [scores[name].fmeasure for name in ROUGES.values()]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        every = task_column(_SUMMARIES, references[_SUMMARIES])
        columns: list[Column] = [
            replace(every, name=name, statistic=_number(place), scale=Scale.POINTS) for place, name in enumerate(ROUGES)
        ]
        if _TIMING in references:
            timed = task_column(_TIMING, references[_TIMING])
            columns.append(replace(timed, name="seconds", statistic=_number(0, 1), lower_is_better=True))
            columns.append(replace(timed, name="tokens/s", statistic=lambda means: means[..., 1] / means[..., 0]))
        return Columns(columns, columns, columns[2])

    def export(self, summary: "Summary", output_dir: Path) -> None:
        from kv_lm_eval.report.tables import Table
        from kv_lm_eval.report.text import as_csv

        rows, comparison = [], Comparison(summary.study)
        for experiment in summary.study.experiments:
            for (task, index), outcome in experiment.outcomes.items():
                if task == _SUMMARIES and outcome.cache:
                    [cache] = comparison.caches(experiment, [(task, index)])
                    row = {"setting": experiment.label, "sample": index, "cache MiB": cache["bytes"] / 2**20}
                    row |= {name: 100 * score for name, score in zip(ROUGES, outcome.score, strict=True)}
                    if timed := experiment.outcomes.get((_TIMING, index)):
                        row |= {"seconds": timed.score[0], "tokens/s": timed.score[1] / timed.score[0]}
                    rows.append(row | {"summary": outcome.output})
        write_text(output_dir / "tables" / f"summarize_{summary.study.name}_samples.csv", as_csv(Table(rows)))


SUMMARIZE = Summarize()


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.suites.session import Session

    session, dataset = Session(options), DATASETS[options.dataset]
    rows = list(islice(dataset_rows(options.dataset, options.data_dir), shared.limited(options, options.num_samples)))
    if not rows:
        raise UsageError(f"{options.dataset} has no rows.")
    from kv_lm_eval.suites.measuring import hardware

    engine, new_tokens = session.engine, options.max_new_tokens or dataset.new_tokens
    positions = engine.anatomy.max_length or 2**30
    length = options.max_length or min(dataset.prompt_tokens, positions - new_tokens)
    if length + new_tokens > positions:
        raise UsageError(f"--max_length {length} and {new_tokens} new tokens exceed the model's {positions} positions.")
    prompts = [summary_prompt(dataset, row, engine.tokenizer, length, options.question == "seen") for row in rows]
    source, generation = {"checksum": digest(rows), "prompt_tokens": length}, {"max_new_tokens": new_tokens}
    tasks = [Task(_SUMMARIES, prompts, generation, source)]
    if options.timed_samples and options.inspect is None:
        conditions = generation | {"hardware": hardware(engine)}
        tasks.append(Task(_TIMING, prompts[: options.timed_samples], conditions, work=time_alone))
    shown, departures = shared.question_protocol(options)
    departures = departures | (generation if options.max_new_tokens else {})
    if options.max_length not in (None, dataset.prompt_tokens):
        departures["max_length"] = options.max_length
    session.run(Protocol(SUMMARIZE, {"dataset": options.dataset, **shown}, departures, {}), tasks)


def command(parser: argparse.ArgumentParser) -> None:
    """Summarise articles or reports, and report ROUGE, cache size and speed."""
    add = parser.add_argument
    shared.add_sweep_options(parser, output_dir="results/summarize")
    shared.add_generation_options(parser)
    add("--dataset", type=str.lower, choices=DATASETS, default="cnn_dailymail")
    add("--data_dir", type=Path, help=DATA_DIR_HELP)
    add("--num_samples", type=shared.typed(PositiveInt), default=100, help="default: 100")
    add("--timed_samples", type=shared.typed(NonNegativeInt), default=2, help="run again alone, for speed (default: 2)")
    lengths = ", ".join(f"{dataset.prompt_tokens} for {name}" for name, dataset in DATASETS.items())
    add("--max_length", type=shared.typed(PositiveInt), help=f"tokens of input, at most (default: {lengths})")
    add("--max_new_tokens", type=shared.typed(PositiveInt), help="default: 64, and 512 for gov_report")
    parser.set_defaults(run=_run)
