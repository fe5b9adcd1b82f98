"""Reads whole passages for prompt compressors: each token's loss, and statistics of each layer's attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kv_lm_eval.engine.api import Engine
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.kernels import AttentionRule, Backend, blocked
from kv_lm_eval.engine.limits import pass_tokens
from kv_lm_eval.engine.routing import ignore_context
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.errors import NonFiniteLogitsError, UsageError
from kv_lm_eval.passages import Passage, Reading


@dataclass(frozen=True)
class Attention:
    """One layer's attention within one passage. No statistic builds the whole matrix."""

    layer: int
    q: Tensor  # (1, heads, n, d)
    k: Tensor
    rule: AttentionRule
    backend: Backend
    suffixes: Sequence[tuple[Tensor, Tensor]] = ()  # their queries and keys

    def followed_by(self, suffix: int) -> "Attention":
        q, k = self.suffixes[suffix]
        return replace(self, q=torch.cat([self.q, q], 2), k=torch.cat([self.k, k], 2), suffixes=())

    def until(self, length: int) -> "Attention":
        return replace(self, q=self.q[:, :, :length], k=self.k[:, :, :length], suffixes=())

    def mean(self, rows: int) -> Tensor:
        """Over the last `rows` queries and all heads, as (n,)."""
        q = self.q[:, :, -rows:]
        return self.backend.column_sums(q, self.k, self.rule)[0].mean(0) / q.shape[2]

    def mean_by_head(self, rows: int) -> Tensor:
        """Over the last `rows` queries, as (heads, n)."""
        q = self.q[:, :, -rows:]
        k = self.k.repeat_interleave(q.shape[1] // self.k.shape[1], 1)
        return self.backend.column_sums(q, k, self.rule)[0] / q.shape[2]

    def mean_peak(self, rows: int) -> Tensor:
        """The most that any of the last `rows` queries gives each token, averaged over heads, as (n,)."""
        peaks = self.q.new_zeros(self.q.shape[1], self.k.shape[2], dtype=torch.float32)
        for _, columns, weights in blocked.causal_weights(self.q[:, :, -rows:], self.k, self.rule):
            peaks[:, columns] = peaks[:, columns].maximum(weights.amax(3).flatten(0, 2))
        return peaks.mean(0)

    def carry(self, shares: np.ndarray) -> np.ndarray:
        """Row vectors (..., n) times the mean of the heads' attention matrices."""
        before = torch.as_tensor(shares, dtype=torch.float32, device=self.q.device)
        after = torch.zeros_like(before)
        for rows, columns, weights in blocked.causal_weights(self.q, self.k, self.rule):
            after[..., columns] += before[..., rows] @ weights.flatten(0, 2).mean(0)
        return after.cpu().numpy()


Reduce = Callable[[Passage, Attention], Any]


def position_room(engine: Engine) -> int:
    """Past LongRoPE's switch, a passage's scores would depend on its batch-mates."""
    return min(engine.anatomy.max_length or 2**31, engine.anatomy.rope_switch or 2**31)


def read(
    engine: Engine, passages: Sequence[Passage], reduce: Reduce | None = None, layers: int | None = None
) -> Iterator[Reading]:
    """Reads as many passages at a time as fit one pass. `layers` spares the higher ones, where nothing is scored."""
    if (needed := max((each.positions for each in passages), default=0)) > (room := position_room(engine)):
        raise UsageError(f"A passage needs {needed} positions, and the model has {room}. Lower chunk_size.")
    for together in chunked(passages, (len, pass_tokens(engine.anatomy.layers[0].device))):
        with engine.running(needed) as runtime:
            readings = _read_pass(runtime, together, reduce, layers or len(runtime.anatomy.layers))
        yield from readings


def _attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
    """(tokens, heads, d), for the last queries of one sequence."""
    if q.shape[2] == k.shape[2]:
        return backend.causal(q, k, v, rule)[0]
    return rule.drained(*blocked.self_attention(q, k, v, rule))[0].transpose(0, 1)


def _read_pass(runtime: Runtime, passages: list[Passage], reduce: Reduce | None, layers: int) -> list[Reading]:
    model, scored = replace(runtime.model, layers=layers), any(passage.scored for passage in passages)
    runs = [run for passage in passages for run in passage.runs()]
    reduced: list[list[Any]] = [[] for _ in passages]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        pieces = zip(*(x[None].split([len(tokens) for tokens, _ in runs], 2) for x in (q, k, v)), strict=True)
        sequences = []
        for passage, results in zip(passages, reduced, strict=True):
            queries, keys, values = next(pieces)
            suffixes = [next(pieces) for _ in passage.suffixes]
            if (prefix := passage.prefix) is not None:
                if layer in prefix.layers:
                    keys, values = (
                        torch.cat(pair, 2) for pair in zip(prefix.layers[layer], (keys, values), strict=True)
                    )
                end = prefix.length + passage.remembered
                prefix.layers[layer] = keys[:, :, :end], values[:, :, :end]
            if reduce:
                seen = Attention(layer, queries, keys, rule, runtime.backend, [own[:2] for own in suffixes])
                results.append(reduce(passage, seen))
            sequences.append((queries, keys, values))
            sequences += [(own[0], torch.cat([keys, own[1]], 2), torch.cat([values, own[2]], 2)) for own in suffixes]
        if layer == layers - 1 and not scored:
            return ignore_context(layer, q, k, v, rule)
        return torch.cat([_attend(runtime.backend, *sequence, rule) for sequence in sequences])

    tokens = model.tensor(list(chain.from_iterable(tokens for tokens, _ in runs)))
    positions = torch.cat([torch.arange(first, first + len(tokens)) for tokens, first in runs]).to(model.device)
    losses = np.zeros(0, np.float32)
    if scored:
        rows, start = list[int](), 0
        for passage in passages:
            last = start + len(passage.tokens) - 1
            rows += range(last - passage.scored, last)
            start += len(passage)
        targets = tokens[model.tensor(rows) + 1].tolist()
        hidden = model.hidden(tokens, positions, attend)[rows]
        losses = -np.array(runtime.logprobs(hidden, range(len(rows)), targets)[0], np.float32)
    else:
        model.feed(tokens, positions, attend)
    if not np.isfinite(losses).all():
        raise NonFiniteLogitsError("a prompt compressor")
    for passage in passages:
        if passage.prefix is not None:
            passage.prefix.length += passage.remembered
    ends = np.cumsum([passage.scored for passage in passages])
    return list(map(Reading, np.split(losses, ends[:-1]), reduced))
