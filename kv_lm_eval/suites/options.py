"""The one definition of each option that commands share. Importing it loads nothing heavy."""

import argparse
import logging
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.validation import Bound, NonNegativeInt, PositiveInt, converted

Command = Callable[[argparse.ArgumentParser], None]  # adds its options, and sets `run`; its docstring is its help

DEFAULT_METHODS = "snapkv,pyramidkv,h2o,tova,streaming"


def installed_commands() -> dict[str, Command]:
    return {entry.name: entry.load() for entry in entry_points(group="kv_lm_eval.commands")}


def typed(hint: Any) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return converted("value", text.strip(), hint)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def listed(hint: Any = str) -> Callable[[str], list[Any]]:
    """A comma-separated list. Spaces and repeats are dropped."""

    def convert(text: str) -> list[Any]:
        items = list(dict.fromkeys(typed(hint)(item) for item in text.split(",") if item.strip()))
        if not items:
            raise argparse.ArgumentTypeError("the list is empty")
        return items

    return convert


def chosen_names(kind: str, given: Iterable[str], known: Iterable[str]) -> list[str]:
    known = list(known)
    names = list(dict.fromkeys(name.lower() for name in given))
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)
    return names


def add_report_options(parser: argparse.ArgumentParser) -> None:
    at_least_zero = typed(Annotated[float, Bound(lambda points: points >= 0, "at least 0")])
    parser.add_argument("--output_file", type=Path, help="also write the table to this JSON file")
    parser.add_argument("--tolerance", type=at_least_zero, default=1.0, help="acceptable loss, in points (default: 1)")


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", "--model_name", help=f"a hub id or a folder (default: {DEFAULT_MODEL})")


def model_name(options: argparse.Namespace) -> str:
    if options.model is None:
        logging.getLogger(__name__).info("No --model given, so it is %s.", DEFAULT_MODEL)
    return options.model or DEFAULT_MODEL


def add_seed_option(parser: argparse.ArgumentParser, seed: int) -> None:
    parser.add_argument("--seed", type=typed(NonNegativeInt), default=seed, help=f"default: {seed}")
    parser.set_defaults(default_seed=seed)


def add_loading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_option(parser)
    add("--device", help="cpu, cuda:1, or auto to spread the model over all GPUs (default: a GPU if there is one)")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="default: float32 on a CPU, else auto")


def add_limit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=typed(PositiveInt), help="take only the first samples of each task")


def limited(options: argparse.Namespace, count: int) -> int:
    return min(count, options.limit or count)


def add_run_options(parser: argparse.ArgumentParser, output_dir: str, seed: int = 0) -> None:
    add = parser.add_argument
    add_loading_options(parser)
    add_limit_option(parser)
    add_seed_option(parser, seed)
    add("--output_dir", type=Path, default=Path(output_dir), help=f"a rerun there resumes (default: {output_dir})")
    add("--dry_run", action="store_true", help="check the data and the lengths, list the work, and stop")
    add_report_options(parser)


def add_sweep_options(
    parser: argparse.ArgumentParser, output_dir: str, methods: str = DEFAULT_METHODS, seed: int = 0
) -> None:
    add = parser.add_argument
    add_run_options(parser, output_dir, seed)
    add("--methods", "--method", type=listed(), default=methods, help=f"as in h2o,snapkv:kernel=5 (default: {methods})")
    sizes = parser.add_mutually_exclusive_group()
    ratios = "--ratios", "--ratio", "--compression_ratios", "--compression_ratio"
    sizes.add_argument(*ratios, type=listed(float), metavar="R,...", help="4 keeps a quarter (default: 4)")
    budgets = "--budgets", "--budget", "--kv_cache_sizes"
    sizes.add_argument(*budgets, type=listed(PositiveInt), metavar="B,...", help="entries per layer and KV head")
    add("--num_sink", type=typed(NonNegativeInt), help="for every method that does not give its own")
    add("--num_recent", type=typed(NonNegativeInt), help="likewise")
    add("--lst_checkpoint", type=Path, help="default: where `kv-eval train-lst` saves one for the model")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inspect",
        type=typed(NonNegativeInt),
        metavar="N",
        help="write a page on what each setting keeps of sample N (from 0) of each task, in place of the run",
    )
    parser.add_argument(
        "--question",
        choices=["seen", "unseen"],
        default="seen",
        help="whether the method sees the question, or it is fed after compression (default: seen)",
    )


def question_protocol(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """A Protocol's `shown` and `departures`."""
    shown = {"question": options.question}
    return shown, {} if options.question == "seen" else shown
