"""`kv-eval ruler`, and the steps of `python -m ruler_tasks`."""

import argparse
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kv_lm_eval.chat import without_reasoning
from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Protocol
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Task, Text
from kv_lm_eval.sizes import check_generated
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import Bound, PositiveInt
from ruler_tasks.corpora import Corpora
from ruler_tasks.counting import TokenCounter
from ruler_tasks.files import TaskRows, find_predictions, read_samples, write_samples
from ruler_tasks.fitting import MAX_LENGTH, Samples
from ruler_tasks.generators import GENERATORS
from ruler_tasks.scoring import LENGTHS, RULER, task_name

if TYPE_CHECKING:
    from kv_lm_eval.suites.session import Session

SEED = 42

logger = logging.getLogger("kv_lm_eval.ruler")


def _add_choice_options(parser: argparse.ArgumentParser) -> None:
    length = Annotated[int, Bound(lambda length: 1 <= length <= MAX_LENGTH, f"from 1 to {MAX_LENGTH}")]
    parser.add_argument("--tasks", type=shared.listed(), help="default: all 13")
    parser.add_argument(
        "--context_lengths", type=shared.listed(length), metavar="N,...", help="default: 4096 to 131072"
    )


def _add_sample_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_choice_options(parser)
    add("--num_samples", type=shared.typed(PositiveInt), default=500, help="per task and length (default: 500)")
    add("--data_dir", type=Path, help="a folder with the essays, SQuAD and HotpotQA (default: download them)")
    add("--sentence_splitter", choices=["punkt", "untrained"], default="punkt", help="untrained needs no download")


def _tasks(options: argparse.Namespace) -> list[str]:
    return shared.chosen_names("task of RULER", options.tasks or GENERATORS, GENERATORS)


def _fingerprint(tokenizer: Any) -> str:
    return digest(tokenizer.get_vocab(), tokenizer.chat_template)


class _Source:
    """Loads every corpus at once, so that a missing one shows before any work."""

    def __init__(self, options: argparse.Namespace) -> None:
        count = len(_tasks(options)) * shared.limited(options, options.num_samples)
        check_generated(count, options.context_lengths or list(LENGTHS))
        self.options, self.corpora = options, Corpora(options.data_dir, options.sentence_splitter)
        self.substitutes = {task: GENERATORS[task].substitutes(self.corpora) for task in _tasks(options)}
        for text in sorted({text for texts in self.substitutes.values() for text in texts}):
            logger.warning("Not official: %s.", text)

    def samples(self, tokenizer: Any, lengths: Sequence[int]) -> Iterator[TaskRows]:
        counter, count = TokenCounter(tokenizer), shared.limited(self.options, self.options.num_samples)
        fingerprint = _fingerprint(tokenizer)
        for length in lengths:
            for task, substitutes in self.substitutes.items():
                rows = Samples(task, length, self.options.seed, counter, self.corpora).rows(count)
                yield TaskRows(task, length, rows, substitutes, fingerprint)


def _task(session: "Session", samples: TaskRows) -> Task:
    generator, name = GENERATORS[samples.task], task_name(samples.task, samples.length)
    limit, prompts, checksums = session.engine.anatomy.max_length, [], []
    for row in samples.rows:
        question = row["input"].rfind(generator.question_start)
        turn = without_reasoning(session.engine.tokenizer, row["input"])  # rows may come from others' generators
        text = Text(turn + (row.get("answer_prefix") or ""), len(row["input"]) if question < 0 else question)
        prompt = text.encode(session.engine.tokenizer, session.options.question == "seen")
        if limit and len(prompt.tokens) + generator.new_tokens - 1 > limit:
            raise UsageError(
                f"{name} has a sample of {len(prompt.tokens)} tokens, too long for the model's {limit} positions."
            )
        [reference] = RULER.references(name, [("", row)], predicted=False)
        prompts.append(replace(prompt, reference=reference, evidence=row["outputs"]))
        checksums.append(digest(text.text, row["outputs"]))
    source = {"checksum": digest(checksums), "substitutes": samples.substitutes}
    return Task(name, prompts, {"max_new_tokens": generator.new_tokens}, source)


def _run(session: "Session", samples: Iterable[TaskRows]) -> None:
    session.run(
        Protocol(RULER, *shared.question_protocol(session.options), {}), [_task(session, each) for each in samples]
    )


def sweep(parser: argparse.ArgumentParser) -> None:
    """Generate RULER's samples, run them, and report."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.session import Session

        session, source = Session(options), _Source(options)
        lengths = session.fitting_lengths(options.context_lengths, LENGTHS)
        _run(session, source.samples(session.engine.tokenizer, lengths))

    shared.add_sweep_options(parser, output_dir="results/ruler", seed=SEED)
    shared.add_generation_options(parser)
    _add_sample_options(parser)
    parser.set_defaults(run=run)


def generate(parser: argparse.ArgumentParser) -> None:
    """Write <length>/<task>/validation.jsonl for a model's tokenizer."""

    def run(options: argparse.Namespace) -> None:
        source = _Source(options)
        from kv_lm_eval.engine.loading import load_tokenizer

        tokenizer = load_tokenizer(shared.model_source(options))
        for samples in source.samples(tokenizer, sorted(options.context_lengths or LENGTHS)):
            print(write_samples(options.output_dir, samples), flush=True)

    shared.add_model_option(parser)
    shared.add_seed_option(parser, SEED)
    _add_sample_options(parser)
    parser.add_argument("--limit", type=shared.typed(PositiveInt), help="a cap on --num_samples")
    parser.add_argument(
        "--output_dir", type=Path, default=Path("results/ruler-data"), help="default: results/ruler-data"
    )
    parser.set_defaults(run=run)


def predict(parser: argparse.ArgumentParser) -> None:
    """Run generated samples under a setting, and under dense beside it."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.session import Session

        session, found = Session(options), read_samples(options.data_dir, options.limit)
        missing = set(_tasks(options) if options.tasks else []) - {each.task for each in found}
        missing |= {str(length) for length in set(options.context_lengths or []) - {each.length for each in found}}
        if missing:
            raise UsageError(f"{options.data_dir} has no samples for {', '.join(sorted(missing))}.")
        if {each.tokenizer for each in found} - {None, _fingerprint(session.engine.tokenizer)}:
            raise UsageError(
                f"{options.data_dir} was generated for another tokenizer or chat template. Generate it for this model."
            )
        lengths = session.fitting_lengths(options.context_lengths, list({each.length for each in found}))
        _run(session, [each for each in found if each.length in lengths and each.task in _tasks(options)])

    shared.add_sweep_options(parser, output_dir="results/ruler", methods="dense", seed=SEED)
    shared.add_generation_options(parser)
    _add_choice_options(parser)
    parser.add_argument("--data_dir", type=Path, required=True, help="the --output_dir of generate")
    parser.set_defaults(run=run)


def score(parser: argparse.ArgumentParser) -> None:
    """Score predictions, ours or others', and write summary.csv and the reports. Needs no model."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.runs.prediction_folders import as_studies
        from kv_lm_eval.suites.rescoring import read_folders, rescoring

        folders = find_predictions(options.data_dir)
        predictions = read_folders(folders, options.data_dir)
        with rescoring(options.data_dir, options.output_dir or options.data_dir, options) as scoring:
            summaries = scoring.score(as_studies(predictions, {}))
            scoring.report_all([RULER.name], predictions, {})
            scoring.write_scores(summaries, folders)

    parser.add_argument("--data_dir", type=Path, required=True, help="a folder with predictions, at any depth")
    parser.add_argument("--output_dir", type=Path, help="default: --data_dir")
    shared.add_report_options(parser)
    parser.set_defaults(run=run)
