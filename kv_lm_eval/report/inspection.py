"""A self-contained page that shows what each setting kept of one prompt."""

import base64
import io
import re
from collections.abc import Sequence
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment
from matplotlib.image import imsave
from tokenizers.decoders import DecodeStream

from kv_lm_eval.runs.files import write_text
from kv_lm_eval.runs.prompts import Prompt

_MAP_COLUMNS = 1200
_SHORTEST_EVIDENCE = 3  # characters; a shorter answer is found everywhere


def _token_texts(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """A character that spans tokens goes to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in tokens]


def _marked(texts: Sequence[str], evidence: Sequence[str]) -> np.ndarray:
    whole, ends = "".join(texts), np.array(list(accumulate(map(len, texts))))
    marked = np.zeros(len(texts), dtype=bool)
    for text in (text.strip() for text in evidence if len(text.strip()) >= _SHORTEST_EVIDENCE):
        for found in re.finditer(re.escape(text), whole):
            marked[ends.searchsorted(found.start(), "right") : ends.searchsorted(found.end()) + 1] = True
    return marked


def _shares(kept: Sequence[Sequence[Sequence[int]]], layers: Sequence[int], length: int) -> np.ndarray:
    """(layers, positions): the share of KV heads that hold each position."""
    counts = [np.bincount(np.concatenate(kept[layer]).astype(int), minlength=length) for layer in layers]
    return np.array([count / len(kept[layer]) for count, layer in zip(counts, layers, strict=True)])


def _picture(values: np.ndarray, colours: str, reduce: Any = np.mean) -> str:
    columns = np.array_split(values, min(values.shape[1], _MAP_COLUMNS), axis=1)
    file = io.BytesIO()
    imsave(
        file, np.stack([reduce(column, axis=1) for column in columns], 1), cmap=colours, vmin=0, vmax=1, format="png"
    )
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_inspection(
    path: Path,
    title: str,
    prompt: Prompt,
    tokenizer: Any,
    labels: Sequence[str],
    answers: Sequence[Any],
    kept: Sequence[Any],
    layers: Sequence[int],
) -> None:
    """`labels` and `answers` start with dense; `kept` has the other settings' positions. `layers` are compressed."""
    texts, length = _token_texts(tokenizer, prompt.tokens), max(1, prompt.split - 1)
    marked = _marked(texts, prompt.evidence)
    every_share = [np.ones((len(layers), length)), *(_shares(each, layers, length) for each in kept)]
    settings = [
        {
            "label": label,
            "answer": answer.text,
            "same": answer.text == answers[0].text,
            "kept": answer.cache.kept_fraction,
            "evidence": shares[:, marked[:length]].mean() if marked[:length].any() else None,
            "map": _picture(shares, "Blues"),
            "percent": (100 * shares.mean(0)).round().astype(int).tolist(),
        }
        for label, answer, shares in zip(labels, answers, every_share, strict=True)
    ]
    template = Environment(autoescape=True).from_string(
        files(__package__).joinpath("inspection.html").read_text("utf-8")
    )
    strip = _picture(0.6 * marked[None, :length], "Oranges", np.max)
    tokens = zip(texts, marked, strict=True)
    write_text(
        path, template.render(title=title, settings=settings, tokens=tokens, length=length, layers=layers, strip=strip)
    )
