"""LLMLingua-2 (Pan et al., 2024): a trained classifier says which words to keep."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from kv_lm_eval.errors import UnsupportedModelError
from kv_lm_eval.prompt.base import Chunk, Scorer
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.prompt.model import CompressorModel

_LONGEST_CHUNK = 510
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def _word_starts(tokenizer: Any, ids: list[int]) -> np.ndarray:
    pieces = tokenizer.convert_ids_to_tokens(ids)
    if mark := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):
        return np.array([not piece.startswith(mark) for piece in pieces], bool)
    return np.array([each[0] == _SPACE_MARK or unicodedata.category(each[0])[0] in "PS" for each in pieces], bool)


@dataclass(frozen=True, kw_only=True)
class LLMLingua2(Scorer):
    """Keeps whole words, by a token classifier."""

    name = "llmlingua-2"
    default_model = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"

    force_tokens: str = ""  # words that score 1, joined by + and escaped as in a URL: ?+%2C+%0A
    force_reserve_digit: bool = False

    def split(self, model: CompressorModel, context: str | Sequence[str], question: str) -> Context:
        whole = Context.of(model.tokenizer, context, "")
        words = replace(whole, starts_word=_word_starts(model.tokenizer, whole.ids))
        return words.in_chunks(min(self.chunk_size, _LONGEST_CHUNK))

    def weights(self, model: CompressorModel) -> Any:
        if not model.is_classifier or model.config.num_labels != 2:
            raise UnsupportedModelError(
                f"llmlingua-2 needs a token classifier with two labels, such as {self.default_model}. "
                f"{model.name} is none."
            )
        return model.classifier

    def check(self, model: CompressorModel, context: str, question: str) -> None:
        """Any text fits."""

    def score(self, model: CompressorModel, chunks: Sequence[Chunk]) -> Iterable[np.ndarray]:
        from kv_lm_eval.engine.classifier import keep_probabilities

        return keep_probabilities(model.classifier, model.tokenizer, [chunk.ids for chunk in chunks])

    def finish(self, context: Context, scores: np.ndarray) -> np.ndarray:
        if context.starts_word is None or not len(context):
            return scores
        firsts = np.union1d(0, np.flatnonzero(context.starts_word))
        sizes = np.diff(firsts, append=len(context))
        means = np.add.reduceat(scores, firsts) / sizes
        forced = {unquote(each) for each in self.force_tokens.split("+") if each}
        for at, first in enumerate(firsts) if forced or self.force_reserve_digit else ():
            word = context.token_text(first, first + sizes[at] - 1)  # a newline is no token, and goes with the next
            if forced & {word.strip(), *re.findall("\n", word)} or (
                self.force_reserve_digit and re.search(r"\d", word)
            ):
                means[at] = 1
        return np.repeat(means, sizes)
