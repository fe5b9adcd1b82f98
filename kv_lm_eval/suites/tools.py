"""Commands that serve single methods: `train-lst`, `calibrate`, `delta-k` and `check`."""

import argparse
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import digest, write_bytes
from kv_lm_eval.runs.rows import FORMATS
from kv_lm_eval.suites import options as shared
from kv_lm_eval.suites.summarize import DATA_DIR_HELP, DATASETS
from kv_lm_eval.validation import NonNegativeInt, PositiveInt

if TYPE_CHECKING:
    from torch import Tensor

    from kv_lm_eval.engine import Engine

_TEXT_HELP = f"a text file, or {FORMATS} with a text field"


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)


def _training_windows(
    options: argparse.Namespace, repository: str, field: str, **part: str
) -> tuple["Engine", "Tensor"]:
    """From --dataset, or else from that data set's training split."""
    import torch

    from kv_lm_eval.runs.downloads import hub_rows
    from kv_lm_eval.suites.perplexity import windows
    from kv_lm_eval.suites.texts import from_file

    texts = (
        from_file(options.dataset)
        if options.dataset
        else (row[field] for row in hub_rows(repository, split="train", **part))
    )
    engine = shared.start_engine(options)
    if not 2 < options.seq_length <= min(engine.anatomy.max_length or 2**30, engine.anatomy.rope_switch or 2**30):
        raise UsageError(f"--seq_length {options.seq_length} should be above 2, and within the model's positions.")
    samples = [
        each.tokens for each in islice(windows(texts, engine.tokenizer, options.seq_length, 0), options.num_samples)
    ]
    if len(samples) < getattr(options, "batch_size", 1):
        raise UsageError(f"The text holds only {len(samples)} windows of {options.seq_length} tokens.")
    return engine, torch.tensor(samples)


def _train_lst(options: argparse.Namespace) -> None:
    from kv_lm_eval.methods import Setting
    from kv_lm_eval.methods.checkpoints import default_checkpoint
    from kv_lm_eval.suites.lst_training import train

    budgets = Setting.create("lst", ratio=options.ratio).allot(options.seq_length // 2, 1)
    if not budgets:
        raise UsageError("--ratio and --seq_length leave nothing to merge.")
    engine, windows = _training_windows(options, "kmfoda/booksum", "chapter")
    recipe = {name: getattr(options, name) for name in ("ratio", "seq_length", "batch_size", "seed")}
    path = options.output_file or default_checkpoint("lst", engine.facts)
    train(engine, windows, budgets[0], path, options.steps, recipe | {"text": digest(windows.tolist())})


def _calibrate(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from kv_lm_eval.methods.checkpoints import checkpoint_bytes, default_checkpoint, read_checkpoint
    from kv_lm_eval.suites.calibration import calibrate

    options.num_samples = options.num_samples or {"kvquant": 16, "palu": 256}[options.method]
    engine, windows = _training_windows(options, "Salesforce/wikitext", "text", name="wikitext-2-raw-v1")
    path, text = options.output_file or default_checkpoint(options.method, engine.facts), digest(windows.tolist())
    if not path.exists():
        tensors = calibrate(options.method, engine, tqdm(windows, "calibrate"))
        write_bytes(path, checkpoint_bytes(options.method, engine.facts, tensors, {"text": text}))
    elif read_checkpoint(options.method, path, engine.facts)[1]["text"] != text:
        raise UsageError(f"{path} was calibrated on other text. Delete it, or give another --output_file.")
    print(path)


def calibrate(parser: argparse.ArgumentParser) -> None:
    """Calibrate kvquant or palu for a model, once. Never use test text."""
    add, count = parser.add_argument, shared.typed(PositiveInt)
    shared.add_loading_options(parser)
    add("--method", type=str.lower, choices=["kvquant", "palu"], required=True)
    add("--dataset", type=_file, help=f"{_TEXT_HELP} (default: WikiText-2's train split)")
    add("--seq_length", type=count, default=2048, help="default: 2048")
    add("--num_samples", type=count, help="windows of text, at most (default: 16 for kvquant, 256 for palu)")
    add("--output_file", type=Path, help="default: where the method looks for this model's checkpoint")
    parser.set_defaults(run=_calibrate)


def train_lst(parser: argparse.ArgumentParser) -> None:
    """Train the network of the method lst for a model. The same command resumes, and more --steps go on."""
    add, count = parser.add_argument, shared.typed(PositiveInt)
    shared.add_loading_options(parser)
    shared.add_seed_option(parser, 0)
    add("--dataset", type=_file, help=f"{_TEXT_HELP} (default: BookSum, from the hub)")
    add("--ratio", type=shared.typed(float), default=4.0, help="default: 4")
    add("--steps", type=count, default=2000, help="default: 2000")
    add("--batch_size", type=count, default=4, help="default: 4")
    add("--seq_length", type=count, default=512, help="the first half is compressed (default: 512)")
    add("--num_samples", type=count, default=5000, help="windows of text, at most (default: 5000)")
    add("--output_file", type=Path, help="default: where lst looks for this model's checkpoint")
    parser.set_defaults(run=_train_lst)


def delta_k(parser: argparse.ArgumentParser) -> None:
    """Compare SimCalKV's key offset, ln 2, with the offset that a model's real queries call for."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.delta_k import analyse

        analyse(options)

    add = parser.add_argument
    shared.add_loading_options(parser)
    add("--dataset", type=str.lower, choices=DATASETS, default="xsum", help="its first prompt is used (default: xsum)")
    add("--data_dir", type=Path, help=DATA_DIR_HELP)
    add("--layers", type=shared.listed(NonNegativeInt), help="default: the middle one")
    add("--heads", type=shared.listed(NonNegativeInt), help="query heads (default: all)")
    add("--steps", type=shared.typed(PositiveInt), default=60, help="of greedy decoding (default: 60)")
    add("--output_dir", type=Path, default=Path("results/delta-k"), help="default: results/delta-k")
    parser.set_defaults(run=run)


def check(parser: argparse.ArgumentParser) -> None:
    """Run the contract tests on a method, with a tiny random model."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.methods.setting import build_method, split_setting

        build_method(*split_setting(options.method))  # a bad name shows before torch loads
        from kv_lm_eval.suites.contract import check_method

        if failures := check_method(options.method):
            raise UsageError(f"{options.method} failed {failures} checks.")

    parser.add_argument("method", help="a name or module:Class, with any parameters but a size")
    parser.set_defaults(run=run)
