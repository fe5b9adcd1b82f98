"""`kv-eval perplexity`."""

import argparse
import logging
import math
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.benchmark import Benchmark, Columns, Protocol, Reference, Scale, task_column
from kv_lm_eval.runs.files import digest, encodable
from kv_lm_eval.runs.prompts import Keep, Prompt, Task
from kv_lm_eval.runs.rows import FORMATS
from kv_lm_eval.suites import options as shared
from kv_lm_eval.suites.texts import DATASETS, documents
from kv_lm_eval.validation import Bound, PositiveInt

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine, Score
    from kv_lm_eval.methods import Setting

NLL, TOKENS, CORRECT, DIVERGENCE, AGREED, BYTES = range(6)  # a window's numbers
_CALL_TOKENS = 2**15  # hidden states of all settings wait for their comparison with dense
_BLOCK_CHARACTERS = 2**21  # tokenized at a time; WikiText-2's test split is one block

logger = logging.getLogger(__name__)


def score_windows(
    engine: "Engine", prompts: Sequence[Prompt], settings: Sequence["Setting"], keep: Keep, compare: bool, seed: int
) -> None:
    def store(index: int, column: int, score: "Score") -> None:
        size, count = score.cache, len(score.token_logprobs)
        if prompts[index].split == 1 and not settings[column].online:  # dense beside streams: its cache at the end
            size = engine.anatomy.size([layer.visible(count) for layer in engine.anatomy.layers], count, shrunk=False)
        output = [-score.logprob, count, sum(score.token_is_greedy), score.divergence or 0.0, score.agreed or 0]
        keep(index, column, {"output": output, "cache": vars(size)})

    # Streams all start from BOS. Told apart by `repeat`, each gets random draws of its own.
    requests = [replace(prompt.request(), repeat=zlib.crc32(prompt.tokens)) for prompt in prompts]
    engine.score(requests, settings, compare=compare, seed=seed, on_result=store)


def perplexity(means: Any) -> Any:
    return math.e ** (means[..., NLL] / means[..., TOKENS])


def per_token(number: int, scale: float = 100) -> Any:
    return lambda means: scale * means[..., number] / means[..., TOKENS]


class Perplexity(Benchmark):
    name = "perplexity"
    has_answers = False

    def score(self, task: str, output: list[float], reference: Reference, options: Mapping[str, Any]) -> list[float]:
        return [*output, reference["bytes"]]

    def columns(self, references: Mapping[str, Sequence[Reference]]) -> Columns:
        [pooled] = (task_column(task, windows) for task, windows in references.items())
        cost = replace(pooled, lower_is_better=True, decimals=4)
        columns = [
            replace(cost, name="perplexity", statistic=perplexity, decimals=3, scale=Scale.PERPLEXITY),
            replace(
                cost, name="bits per byte", statistic=lambda means: means[..., NLL] / math.log(2) / means[..., BYTES]
            ),
            replace(cost, name="KL from dense", statistic=per_token(DIVERGENCE, 1)),
            replace(pooled, name="top-1 agreement", statistic=per_token(AGREED), scale=Scale.POINTS),
        ]
        return Columns(columns, columns, columns[0])


PERPLEXITY = Perplexity()


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    """The documents joined by blank lines, cut at a space into blocks that a tokenizer takes in little memory."""
    waiting: list[str] = []
    size = 0
    for number, text in enumerate(texts):
        waiting.append("\n\n" * bool(number) + text)
        size += len(waiting[-1])
        if size > _BLOCK_CHARACTERS:
            joined, start = "".join(waiting), 0
            while len(joined) - start > _BLOCK_CHARACTERS:
                space = joined.rfind(" ", start + 1, start + _BLOCK_CHARACTERS)
                yield joined[start : (start := start + _BLOCK_CHARACTERS if space < 0 else space)]
            waiting, size = [joined[start:]], len(joined) - start
    yield "".join(waiting)


def _tokens_and_bytes(texts: Iterable[str], tokenizer: Any) -> Iterator[tuple[int, int]]:
    for block in map(encodable, _blocks(texts)):
        encoded, done = tokenizer(block, add_special_tokens=False, return_offsets_mapping=True, verbose=False), 0
        for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield token, len(block[done:end].encode())
            done = max(done, end)


def windows(texts: Iterable[str], tokenizer: Any, length: int, prefilled: int) -> Iterator[Prompt]:
    """Each starts with BOS, if the tokenizer has one. Tokens after the first `prefilled` + 1 are scored."""
    start = [] if tokenizer.bos_token_id is None else [(tokenizer.bos_token_id, 0)]
    stream = _tokens_and_bytes(texts, tokenizer)
    while len(window := [*start, *islice(stream, length - len(start))]) == length:
        tokens, sizes = zip(*window, strict=True)
        yield Prompt(array("I", tokens), prefilled + 1, {"bytes": sum(sizes[prefilled + 1 :])})


def _run(options: argparse.Namespace) -> None:
    from kv_lm_eval.suites.session import Session, sweep_settings

    streaming = options.protocol == "streaming"
    options.methods = options.methods or ("h2o,tova,streaming" if streaming else shared.DEFAULT_METHODS).split(",")
    session = Session(options, sweep_settings(options, **({"online": True} if streaming else {})))
    prefilled = 0 if streaming else int(options.seq_length * options.prefix_ratio)
    if not streaming and not 0 < prefilled < options.seq_length - 1:
        raise UsageError("--seq_length and --prefix_ratio should leave tokens to compress, and tokens to score.")
    texts = documents(options.dataset, options.data_dir)
    if (limit := session.engine.anatomy.max_length) and options.seq_length > limit:
        raise UsageError(f"--seq_length {options.seq_length} exceeds the model's {limit} positions.")
    wanted = shared.limited(options, options.num_samples)
    prompts = list(islice(windows(texts, session.engine.tokenizer, options.seq_length, prefilled), wanted))
    if not prompts:
        raise UsageError(f"The text is shorter than one window of {options.seq_length} tokens. Lower --seq_length.")
    if len(prompts) < wanted:
        logger.info("The text holds %d windows of %d tokens.", len(prompts), options.seq_length)
    name = options.dataset.lower() if options.dataset.lower() in DATASETS else Path(options.dataset).name
    shown = {"dataset": name, "protocol": options.protocol, "seq_length": options.seq_length}
    shown |= {} if streaming else {"prefix_ratio": options.prefix_ratio}
    source = {"checksum": digest([prompt.tokens.tobytes().hex() for prompt in prompts])}
    task = Task("text", prompts, {"compare": True}, source, work=score_windows, call_tokens=_CALL_TOKENS)
    session.run(Protocol(PERPLEXITY, shown, {}, {}), [task])


def command(parser: argparse.ArgumentParser) -> None:
    """Measure perplexity, bits per byte and the divergence from dense on running text."""
    add = parser.add_argument
    shared.add_sweep_options(parser, output_dir="results/perplexity")
    add("--dataset", default="wikitext2", help=f"{', '.join(DATASETS)}, a text file, or {FORMATS} with a text field")
    add("--data_dir", type=Path, help="a folder with the data set (default: the Hugging Face hub)")
    add("--protocol", choices=["prefix", "streaming"], default="prefix", help="streaming cuts after every token")
    add("--seq_length", type=shared.typed(Annotated[int, Bound(lambda n: n > 1, "at least 2")]), default=1024)
    add("--prefix_ratio", type=shared.typed(float), default=0.5, help="the share that is compressed (default: 0.5)")
    add("--num_samples", type=shared.typed(PositiveInt), default=2048, help="windows, at most (default: 2048)")
    parser.set_defaults(run=_run, methods=None)
