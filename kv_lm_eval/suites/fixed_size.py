"""`kv-eval fixed-size`: books streamed through a cache of fixed size."""

import argparse
from array import array
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Benchmark, Column, Columns, Protocol, Reference, Scale
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Prompt, Task
from kv_lm_eval.runs.study import Study
from kv_lm_eval.sizes import check_size
from kv_lm_eval.suites import options as shared
from kv_lm_eval.suites.perplexity import CORRECT, per_token, perplexity, score_windows
from kv_lm_eval.suites.texts import books
from kv_lm_eval.validation import PositiveInt, Share

if TYPE_CHECKING:
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.runs.statistics import Summary

_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer reaches on prose


class FixedSize(Benchmark):
    name = "fixed-size"
    has_answers = False

    def score(self, task: str, output: list[float], reference: Reference, options: Mapping[str, Any]) -> list[float]:
        return output

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        """The protocol takes the plain mean over books."""
        every = [(("books", index),) for index in range(len(references["books"]))]
        by_book = [
            Column(f"book {at + 1}", book, statistic=perplexity, lower_is_better=True, scale=Scale.PERPLEXITY)
            for at, book in enumerate(every)
        ]
        mean = Column("perplexity", parts=tuple(by_book), lower_is_better=True)
        accuracies = [Column("", book, statistic=per_token(CORRECT), scale=Scale.POINTS) for book in every]
        accuracy = Column("accuracy", parts=tuple(accuracies))
        return Columns([*by_book, mean], [mean, accuracy], mean)

    def notes(self, study: Study) -> list[str]:
        trained = study.provenance["tasks"]["books"]["trained_positions"]
        beyond = trained and study.protocol["max_tokens"] > trained
        return [f"The model has {trained} positions, so the rest of each book is extrapolation."] * bool(beyond)

    def table(self, summary: "Summary") -> list[dict[str, Any]]:
        study, rows, comparable = summary.study, [], []
        baseline = summary.cells[study.experiments[0].name]
        for experiment in study.experiments:
            cells = summary.cells[experiment.name]
            kept = [outcome.cache["kept"] for outcome in experiment.outcomes.values() if outcome.cache]
            shown = "budget=", "online=", "keep_ratio=", f"skip_layers={study.protocol['skip_layers']}"
            others = [
                part for part in experiment.parameters.split() if not part.startswith(shown[:3]) and part != shown[3]
            ]
            row = {
                "size": experiment.setting["budget"],
                "strategy": "baseline" if experiment.method == "dense" else " ".join([experiment.method, *others]),
                "keep ratio": 1.0 if experiment.method == "recent_only" else experiment.setting.get("keep_ratio"),
                **{name: cells[name].score for name in ("perplexity", "accuracy")},
                "cache size": sum(kept) / len(kept) if kept else None,
            }
            for name in ("perplexity", "accuracy"):
                difference, dense = cells[name].difference, baseline[name].score
                complete = cells[name].samples == baseline[name].samples
                row[f"{name} change, %"] = (
                    100 * difference / dense if difference is not None and dense and complete else None
                )
            rows.append(row | {"best": "", "flags": summary.flags(experiment)})
            if len(experiment.outcomes) == len(study.references["books"]) and not summary.superseded[experiment.name]:
                comparable.append(rows[-1])
        for size in {row["size"] for row in rows} - {None}:
            rivals = [row for row in comparable if row["size"] == size]
            if rivals:
                min(rivals, key=lambda row: row["perplexity"])["best"] = "best"
        return rows


FIXED_SIZE = FixedSize()


def _settings(options: argparse.Namespace) -> list["Setting"]:
    from kv_lm_eval.methods import DENSE, Setting
    from kv_lm_eval.methods.setting import split_setting

    settings = [DENSE]
    for size in options.fix_kv_sizes:
        for name, own in map(split_setting, ["recent_only", *options.strategies]):
            common = {"budget": size, "online": True, "skip_layers": options.skip_layers}
            sloped = "keep_ratio" in Setting.parameter_names(name) and not own.keys() & {"keep_ratio", "num_recent"}
            ratios = [{"keep_ratio": ratio} for ratio in options.keep_ratios] if sloped else [{}]
            settings += [Setting.create(name, **(common | ratio | own)) for ratio in ratios]
            check_size("settings", len(settings) - 1, "The sweep")
    return list(dict.fromkeys(settings))


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.suites.session import Session

    session = Session(options, _settings(options))
    texts = list(islice(books(options.data_dir), shared.limited(options, options.num_samples)))
    trained, prompts = session.engine.anatomy.max_length, []
    session.extend(options.max_tokens)
    for number, text in enumerate(texts, 1):
        start = text[: _CHARACTERS_PER_TOKEN * options.max_tokens]
        tokens = session.engine.tokenizer.encode(start, verbose=False)
        if min(len(tokens), options.max_tokens) < 2:
            raise UsageError(f"Book {number} has fewer than two tokens.")
        truncated = len(tokens) > options.max_tokens or len(start) < len(text)
        prompts.append(Prompt(array("I", tokens[: options.max_tokens]), 1, truncated=truncated))
    source = {"checksum": digest([prompt.tokens.tolist() for prompt in prompts]), "trained_positions": trained}
    shown = {"protocol": "streaming", "max_tokens": options.max_tokens, "skip_layers": options.skip_layers}
    session.run(
        Protocol(FIXED_SIZE, shown, {}, {}), [Task("books", prompts, {"compare": False}, source, work=score_windows)]
    )


def command(parser: argparse.ArgumentParser) -> None:
    """Stream books through a cache of fixed size, and compare eviction strategies."""
    add = parser.add_argument
    shared.add_run_options(parser, output_dir="results/fixed-size")
    add(
        "--fix_kv_sizes",
        "--budgets",
        type=shared.listed(PositiveInt),
        default="512",
        metavar="B,...",
        help="default: 512",
    )
    add("--strategies", "--methods", type=shared.listed(), default="keep_low,random", help="any with an online form")
    add("--keep_ratios", type=shared.listed(Share), default="0.2", help="the newest entries' share of the budget")
    add(
        "--skip_layers",
        type=lambda text: text.replace(",", "+") or "none",
        default="0,1",
        help="or none (default: 0,1)",
    )
    add("--num_samples", type=shared.typed(PositiveInt), default=10, help="books, at most (default: 10)")
    add("--max_tokens", type=shared.typed(PositiveInt), default=3000, help="of each book (default: 3000)")
    add("--data_dir", type=Path, help="a folder of .txt books (default: PG-19 from the Hugging Face hub)")
    parser.set_defaults(run=_run)
