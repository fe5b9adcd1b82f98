"""EHPC (Fei et al., 2025): a few heads of one layer, found by a needle test, score the text."""

import logging
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kv_lm_eval.errors import UsageError
from kv_lm_eval.passages import Passage, Reading
from kv_lm_eval.prompt.base import AttentionScorer, Chunk, layer_mean
from kv_lm_eval.prompt.model import CompressorModel
from kv_lm_eval.runs.files import digest, read_json, write_json
from kv_lm_eval.validation import NonNegativeInt, PositiveInt

if TYPE_CHECKING:
    from kv_lm_eval.engine.reading import Attention

_HEADS, _PROBE_TOKENS = 8, 1024
_NEEDLE = " The keeper hid the lighthouse key inside a copper kettle."
_QUESTION = "\n\nQuestion: Where did the keeper hide the lighthouse key?\nAnswer: The keeper hid it"
_FILLER = (
    (" The baker", " A tired student", " Our neighbour", " The old captain", " One visitor", " Her brother"),
    (" walked to", " painted", " wrote about", " forgot", " measured", " asked about"),
    (" the market.", " a stone bridge.", " the garden wall.", " last year's harvest.", " the late train."),
)
logger = logging.getLogger(__name__)


def probes(model: CompressorModel) -> list[tuple[Passage, slice]]:
    """Filler with the needle at depths 0.1 to 0.9, and where its tokens are."""
    needle, question, draw = model.encode(_NEEDLE), model.encode(_QUESTION), random.Random(0)
    room, sentences = min(_PROBE_TOKENS, model.room) - len(model.bos + needle + question), []
    while (room := room - len(sentence := model.encode("".join(map(draw.choice, _FILLER))))) >= 0:
        sentences.append(sentence)
    found = []
    for tenths in range(1, 10):
        split = len(sentences) * tenths // 10
        before, after = ([token for each in part for token in each] for part in (sentences[:split], sentences[split:]))
        start = len(model.bos + before)
        found.append((Passage(model.bos + before + needle + after + question), slice(start, start + len(needle))))
    return found


def find_heads(model: CompressorModel, window: int) -> tuple[int, list[int]]:
    """The layer whose heads give the needle most attention in all, and the best of them."""
    passages, needles = zip(*probes(model), strict=True)
    readings = model.read(passages, lambda _, attention: attention.mean_by_head(window))
    by_probe = [
        [layer[:, needle].sum(1) for layer in reading.layers] for reading, needle in zip(readings, needles, strict=True)
    ]
    evidence = [layer_mean(layer) for layer in zip(*by_probe, strict=True)]
    layer = int(np.argmax([heads.sum() for heads in evidence]))
    return layer, np.argsort(-evidence[layer], kind="stable")[:_HEADS].tolist()


@dataclass(frozen=True, kw_only=True)
class EHPC(AttentionScorer):
    """Keeps what the model's evaluator heads attend to from the last positions."""

    name = "ehpc"
    query_aware = True

    window: PositiveInt = 16
    kernel: PositiveInt = 32
    question: bool = True
    layer: NonNegativeInt | None = None  # with `heads`, in place of the search
    heads: tuple[NonNegativeInt, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.layer is None) == bool(self.heads):
            raise UsageError("ehpc takes both layer and heads, as in layer=13:heads=18+13, or searches for both.")

    def for_model(self, model: CompressorModel, folder: Path | None) -> Self:
        layer, heads = self._searched(model, folder) if self.layer is None else (self.layer, self.heads)
        if layer >= model.layers or max(heads) >= model.engine.anatomy.layers[layer].heads:
            raise UsageError(f"{model.name} has no head {max(heads)} in layer {layer}. Both count from 0.")
        return replace(self, layer=layer, heads=tuple(heads))

    def _searched(self, model: CompressorModel, folder: Path | None) -> tuple[int, Any]:
        if folder is None:
            return find_heads(model, self.window)
        path = folder / f"ehpc_heads_{digest(model.checkpoint, self.version, self.window)[:8]}.json"
        if not path.is_file():
            layer, heads = find_heads(model, self.window)
            write_json(path, {"model": model.name, "window": self.window, "layer": layer, "heads": heads})
            logger.info("The evaluator heads of %s are %s in layer %d.", model.name, heads, layer)
        saved = read_json(path, {"layer": int, "heads": list[int]})
        return saved["layer"], saved["heads"]

    def layers_needed(self) -> int:
        return (self.layer or 0) + 1

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        return Passage(model.bos + chunk.ids + (model.encode(chunk.question) if self.question else []))

    def reduce(self, passage: Passage, attention: "Attention") -> Any:
        return attention.mean_by_head(self.window)[list(self.heads)].sum(0) if attention.layer == self.layer else None

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        scores = layer_mean(reading.layers[-1:])[columns]
        return np.convolve(scores, np.full(self.kernel, 1 / self.kernel))[(self.kernel - 1) // 2 :][: len(scores)]
