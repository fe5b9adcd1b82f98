"""The one definition of each option that commands share. Importing it loads nothing heavy."""

import argparse
import logging
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.source import Source, merged, parse_config, template_text
from kv_lm_eval.validation import Bound, NonNegativeInt, PositiveInt, converted

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine

Command = Callable[[argparse.ArgumentParser], None]  # adds its options, and sets `run`; its docstring is its help

DEFAULT_METHODS = "snapkv,pyramidkv,h2o,tova,streaming"
SOURCE_OPTIONS = ("revision", "config", "position_limit", "chat_template", "trust_remote_code", "hub_kernels")


def installed_commands() -> dict[str, Command]:
    return {entry.name: entry.load() for entry in entry_points(group="kv_lm_eval.commands")}


def _parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def typed(hint: Any) -> Callable[[str], Any]:
    return _parsed_by(lambda text: converted("value", text.strip(), hint))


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


class _Merge(argparse.Action):
    """An option that is given twice keeps the entries of both."""

    def __call__(self, _: Any, options: argparse.Namespace, entries: Any, flag: str | None = None) -> None:
        setattr(options, self.dest, merged(getattr(options, self.dest) or {}, entries))


def add_model_option(parser: argparse.ArgumentParser, default_model: str = DEFAULT_MODEL) -> None:
    """--model, and the options of its `Source`."""
    add = parser.add_argument_group("model").add_argument
    add("--model", "--model_name", help=f"a hub id or a folder (default: {default_model})")
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--config",
        type=_parsed_by(parse_config),
        action=_Merge,
        metavar="KEY=VALUE,...",
        help="replaces entries of config.json, as in rope_scaling.rope_type=yarn,rope_scaling.factor=4; or JSON",
    )
    add("--position_limit", type=typed(PositiveInt), metavar="N", help="default: the config's, with its RoPE scaling")
    add("--chat_template", type=_parsed_by(template_text), help="a Jinja file, or its text (default: the model's)")
    add("--trust_remote_code", action="store_true", help="run the checkpoint's own code")
    add("--hub_kernels", action="store_true", help="let kernels from the hub run, as packed MXFP4 and FP8 weights need")


def model_name(options: argparse.Namespace) -> str:
    if options.model is None:
        logging.getLogger(__name__).info("No --model given, so it is %s.", DEFAULT_MODEL)
    return options.model or DEFAULT_MODEL


def model_source(options: argparse.Namespace, name: str | None = None) -> Source:
    """`name` stands in for --model."""
    return Source(name or model_name(options), **{option: getattr(options, option) for option in SOURCE_OPTIONS})


def add_seed_option(parser: argparse.ArgumentParser, seed: int) -> None:
    parser.add_argument("--seed", type=typed(NonNegativeInt), default=seed, help=f"default: {seed}")
    parser.set_defaults(default_seed=seed)


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add("--device", help="cpu, cuda:1, or auto to spread the model over all GPUs (default: a GPU if there is one)")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="default: float32 on a CPU, else auto")
    kernels, fuse = ["auto", "triton", "pytorch"], ["auto", "true", "false"]
    add("--kernels", type=str.lower, choices=kernels, default="auto", help="for attention; auto is Triton on a GPU")
    add("--fuse", type=str.lower, choices=fuse, default="auto", help="compile the layers; auto does for long GPU jobs")


def add_loading_options(parser: argparse.ArgumentParser, default_model: str = DEFAULT_MODEL) -> None:
    """`default_model` is for the help."""
    add_model_option(parser, default_model)
    add_engine_options(parser)


def engine_choices(options: argparse.Namespace) -> dict[str, Any]:
    """--kernels and --fuse, as `Engine` takes them."""
    return {"backend": options.kernels, "fuse": None if options.fuse == "auto" else options.fuse == "true"}


def start_engine(options: argparse.Namespace, model: "Source | Engine | None" = None, **arguments: Any) -> "Engine":
    """The engine of a command with `add_loading_options`. Given an engine, it starts another on the same weights."""
    from kv_lm_eval.engine import Engine

    arguments |= engine_choices(options)
    if model is None or isinstance(model, Source):
        return Engine(model or model_source(options), device=options.device, dtype=options.dtype, **arguments)
    return Engine(model.model, model.tokenizer, **arguments)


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
