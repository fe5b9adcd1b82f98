"""The key offset that would raise a merged entry's logit by ln 2: delta_k = ln 2 / (scale * sum of the query)."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kv_lm_eval.engine import Engine, Request
from kv_lm_eval.engine.observing import observe
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Layer
from kv_lm_eval.report.plots import panels
from kv_lm_eval.report.tables import Table
from kv_lm_eval.report.text import as_csv, as_terminal
from kv_lm_eval.runs.files import write_text
from kv_lm_eval.runs.outputs import OutputFolder, drafting
from kv_lm_eval.runs.store import Store
from kv_lm_eval.suites.options import start_engine
from kv_lm_eval.suites.summarize import DATASETS, dataset_rows, summary_prompt

_NEAR_ZERO = 1e-3  # sums below this call for no meaningful offset


def query_sums(engine: Engine, prompt: list[int], steps: int) -> dict[int, tuple[float, np.ndarray]]:
    """Per layer: its scale, and the sums of the queries that choose the dense answer's tokens, (heads, steps)."""
    [[answer]] = engine.generate([Request(prompt)], ["dense"], max_new_tokens=steps, eos_token_id=[])
    found = {}

    def note(layer: Layer) -> None:
        found[layer.index] = layer.scale, layer.queries[0, :, -len(answer.tokens) :].float().sum(-1).cpu().numpy()

    observe(engine, prompt + answer.tokens[:-1], note)
    return found


def describe(scale: float, sums: np.ndarray) -> dict[str, Any]:
    offsets = math.log(2) / (scale * sums[abs(sums) > _NEAR_ZERO])
    low, median, high = np.percentile(offsets, [25, 50, 75]).tolist() if len(offsets) else (None, None, None)
    return {
        "median sum(q)": float(np.median(sums)),
        "delta_k 25%": low,
        "delta_k median": median,
        "delta_k 75%": high,
        "ln 2": math.log(2),
        "share with sum(q) <= 0": float((sums <= 0).mean()),
    }


def analyse(options: argparse.Namespace) -> None:
    dataset, row = DATASETS[options.dataset], next(dataset_rows(options.dataset, options.data_dir), None)
    if row is None:
        raise UsageError(f"{options.dataset} has no rows.")
    engine = start_engine(options)
    compressed, every_head = engine.anatomy.compressed, range(engine.anatomy.layers[0].heads)
    layers, heads = options.layers or [compressed[len(compressed) // 2]], options.heads or every_head
    if not (set(layers) <= set(compressed) and set(heads) <= set(every_head)):
        raise UsageError(f"The model compresses layers {compressed}, and has {len(every_head)} query heads.")
    length = min(dataset.prompt_tokens, (engine.anatomy.max_length or 2**30) - options.steps)
    found = query_sums(
        engine, summary_prompt(dataset, row, engine.tokenizer, length, True).tokens.tolist(), options.steps
    )
    rows = [
        {"layer": layer, "head": head} | describe(found[layer][0], found[layer][1][head])
        for layer in layers
        for head in heads
    ]
    print(as_terminal(Table(rows)))
    with drafting() as draft:
        write_text(draft / "delta_k.csv", as_csv(Table(rows)))
        _plot(draft / "delta_k.png", engine.facts.name, {layer: found[layer] for layer in layers}, heads)
        print(*OutputFolder(Store(options.output_dir)).add(draft), sep="\n")


def _plot(path: Path, model: str, by_layer: dict[int, tuple[float, np.ndarray]], heads: Sequence[int]) -> None:
    with panels(path, f"{model}: sum(q) while decoding", len(by_layer)) as axes:
        for each, (layer, (scale, sums)) in zip(axes, by_layer.items(), strict=True):
            for head in heads:
                each.plot(sums[head], linewidth=1, label=f"head {head}" if len(heads) <= 12 else None)
            each.axhline(1 / scale, color="black", linestyle="--", label="delta_k = ln 2")
            each.axhline(0, color="grey", linestyle=":", label="below: the offset works backwards")
            each.set(title=f"layer {layer}", xlabel="step", ylabel="sum(q)")
