"""`kv-eval niah` and `kv-eval inspect`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Protocol
from kv_lm_eval.runs.essays import load_essays
from kv_lm_eval.runs.files import digest, read_text
from kv_lm_eval.runs.prompts import Task, Text
from kv_lm_eval.sizes import check_generated
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import Bound, PositiveInt
from niah.haystack import Haystack
from niah.needles import NEEDLES, Needle
from niah.samples import Grid
from niah.scoring import NIAH, words

if TYPE_CHECKING:
    from kv_lm_eval.suites.session import Session

LENGTHS = [1024 * 2**doubling for doubling in range(6)]
Depth = Annotated[float, Bound(lambda depth: 0 <= depth <= 100, "from 0 to 100")]


def _add_needle_options(parser: argparse.ArgumentParser) -> None:
    add, kinds = parser.add_argument, parser.add_mutually_exclusive_group()
    kinds.add_argument("--needles", type=shared.listed(), help=f"of {', '.join(NEEDLES)} (default: standard)")
    kinds.add_argument("--needle", help="your own sentence; {word} and {number} in it are drawn for each sample")
    add("--retrieval_question", help="the question for your needle")
    add("--answer", help="the words that a right reply holds")
    add("--answer_prefix", help="text that starts the reply")
    add("--max_new_tokens", type=shared.typed(PositiveInt), help="default: 30, or fewer for a short answer")
    add("--haystack", "--data_dir", type=Path, help="a text file, or a folder of them (default: download the essays)")
    shared.add_generation_options(parser)


def _needles(options: argparse.Namespace) -> dict[str, Needle]:
    if options.needle is None:
        if options.retrieval_question or options.answer:
            raise UsageError("--retrieval_question and --answer belong to a --needle of your own.")
        needles = {
            name: NEEDLES[name] for name in shared.chosen_names("needle", options.needles or ["standard"], NEEDLES)
        }
    elif options.retrieval_question and words(options.answer or ""):
        needles = {"custom": Needle(options.needle, options.retrieval_question, options.answer)}
    else:
        raise UsageError("--needle needs --retrieval_question and --answer. For a built-in needle, give --needles.")
    changes = {"answer_prefix": options.answer_prefix, "new_tokens": options.max_new_tokens}
    changes = {name: value for name, value in changes.items() if value is not None}
    return {name: replace(needle, **changes) for name, needle in needles.items()}


def _tasks(session: "Session", lengths: Sequence[int] | None, depths: Sequence[float], trials: int) -> list[Task]:
    options = session.options
    needles = _needles(options)
    check_generated(len(needles) * len(depths) * trials, list(lengths or LENGTHS))
    prose = load_essays(options.haystack)
    haystack = Haystack(prose.text, session.engine.tokenizer)
    grid = Grid(haystack, sorted(depths), trials, options.seed, options.question == "seen")
    source: dict[str, object] = {"haystack": prose.label, "checksum": digest(prose.text)}
    fitting = session.fitting_lengths(lengths, LENGTHS)
    return [task for name in needles for length in fitting for task in grid.tasks(name, needles[name], length, source)]


def sweep(parser: argparse.ArgumentParser) -> None:
    """Hide a needle at several lengths and depths, and draw heat maps of how well it is found."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.session import Session

        session = Session(options)
        trials = shared.limited(options, options.num_trials)
        tasks = _tasks(session, options.context_lengths, options.depth_percents, trials)
        shown, departures = shared.question_protocol(options)
        own = [
            getattr(options, name)
            for name in ("needle", "retrieval_question", "answer", "answer_prefix", "max_new_tokens")
        ]
        departures = departures | ({"needle": digest(own)[:6]} if own != [None] * len(own) else {})
        session.run(Protocol(NIAH, shown, departures, {}, data=tasks[0].source["checksum"]), tasks)

    add = parser.add_argument
    shared.add_sweep_options(parser, output_dir="results/niah")
    add("--context_lengths", type=shared.listed(PositiveInt), metavar="N,...", help="default: 1024 to 32768")
    add("--depth_percents", type=shared.listed(Depth), default="0,10,20,30,40,50,60,70,80,90,100", metavar="D,...")
    add(
        "--num_trials", type=shared.typed(PositiveInt), default=3, help="each has another stretch of prose (default: 3)"
    )
    _add_needle_options(parser)
    parser.set_defaults(run=run)


def _own_prompt(session: "Session", text: str) -> Task:
    options, tokenizer = session.options, session.engine.tokenizer
    whole = Text(text + (f"\n{options.retrieval_question}" if options.retrieval_question else ""), len(text))
    whole = whole.as_user_turn(tokenizer)
    prompt = replace(whole, text=whole.text + (options.answer_prefix or "")).encode(
        tokenizer, options.question == "seen"
    )
    prompt = replace(prompt, evidence=[each for each in (options.needle, options.answer) if each])
    return Task(options.prompt_file.name, [prompt], {"max_new_tokens": options.max_new_tokens or Needle.new_tokens})


def inspect(parser: argparse.ArgumentParser) -> None:
    """Write a page that shows what each setting keeps of one prompt, and what it answers."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.session import Session

        session, trial = Session(options), options.inspect or 0
        if options.prompt_file:
            task = _own_prompt(session, read_text(options.prompt_file))
        elif len(options.needles or []) > 1:
            raise UsageError("A page shows one sample. Give one of --needles.")
        else:
            [task] = _tasks(session, [options.context_length], [options.depth_percent], trial + 1)
        session.inspect(task, trial, Path("inspect.html"), options.output_file)

    add = parser.add_argument
    shared.add_sweep_options(parser, output_dir="results/inspect")
    add("--context_length", "--context_lengths", type=shared.typed(PositiveInt), default=1024, help="default: 1024")
    add("--depth_percent", "--depth_percents", type=shared.typed(Depth), default=50.0, help="default: 50")
    add("--prompt_file", type=Path, help="your own prompt, in place of a needle sample; --answer marks text in it")
    _add_needle_options(parser)
    parser.set_defaults(run=run)
