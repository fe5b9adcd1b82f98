"""One layer of a stream while a block of tokens is fed: which entries are alive, and the masked pass over them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from kv_lm_eval.engine.kernels import AttentionRule, blocked
from kv_lm_eval.methods import Budget


@dataclass(frozen=True)
class Held:
    """One layer's entries, (rows, KV heads, count, ...)."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    totals: Tensor  # attention received so far; zero unless the method accumulates it
    bias: Tensor  # added to logits; zero unless the method recompresses

    @classmethod
    def fresh(
        cls, keys: Tensor, values: Tensor, positions: Tensor, totals: Tensor | None = None, bias: Tensor | None = None
    ) -> "Held":
        zeros = torch.zeros(positions.shape, device=positions.device)
        return cls(keys, values, positions.long(), zeros if totals is None else totals, zeros if bias is None else bias)

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, field.name) for field in fields(self))

    def followed_by(self, other: "Held") -> "Held":
        return Held(*(torch.cat(pair, 2) for pair in zip(self, other, strict=True)))

    def take(self, indices: Tensor) -> "Held":
        rows, heads, count = self.positions.shape
        flat = (indices + count * torch.arange(rows * heads, device=indices.device).view(rows, heads, 1)).flatten()
        return Held(*(x.flatten(0, 2).index_select(0, flat).view(*indices.shape, *x.shape[3:]) for x in self))


class Block:
    """A layer's held entries, then a block of new ones. Finds the last query that sees each."""

    def __init__(self, held: Held, q: Tensor, rule: AttentionRule, keys: Tensor, biased: bool) -> None:
        """`keys` are the held ones as attention sees them."""
        self.held, self.q, self.rule, self.keys = held, q, rule, keys
        self.bias = held.bias[:, :, None, None] if biased else None
        self.size, total = q.shape[2], held.positions.shape[2]
        self.old = self.count = total - self.size
        self.fed = 0
        self.last_seen = torch.full_like(held.positions, self.size)
        self.alive = (torch.arange(total, device=q.device) < self.old).expand_as(held.positions).clone()

    def _ages(self, queries: slice) -> Tensor:
        positions = self.held.positions
        return positions[:, :, self.old :][:, :, queries, None] - positions[:, :, None]

    @cached_property
    def _unseen(self) -> Tensor:
        """(rows or 1, KV heads or 1, queries, entries): the future, and what the model's window hides."""
        index = torch.arange(self.old + self.size, device=self.q.device)
        future = (index[self.old :, None] < index)[None, None]
        return future | (self._ages(slice(None)) >= self.rule.window) if self.rule.window else future

    @cached_property
    def _logits(self) -> Tensor:
        return blocked.logits(self.q, self.keys, self.rule).masked_fill_(self._unseen[:, :, None], -torch.inf)

    def _attention(self, queries: slice) -> Tensor:
        logits = torch.where(self.alive[:, :, None, None], self._logits[:, :, :, queries], -torch.inf)
        return self.rule.softmax(logits if self.bias is None else logits + self.bias).sum(3).mean(2)

    def feed(self, end: int, accumulate: bool) -> None:
        self.alive[:, :, self.old + self.fed : self.old + end] = True
        if accumulate and end > self.fed:
            self.held.totals.add_(self._attention(slice(self.fed, end)))
        self.count, self.fed = self.count + end - self.fed, end

    def newest_attention(self) -> Tensor:
        return self._attention(slice(self.fed - 1, self.fed))

    def attention_from(self, queries: Tensor) -> Tensor:
        """What the live entries get from the newest queries fed, which may reach back before the block."""
        steps = torch.arange(1 - queries.shape[2], 1, device=queries.device)
        ages = (self.newest + steps)[..., None] - self.held.positions[:, :, None]  # (rows, KV heads, queries, entries)
        hidden = (ages < 0) | ~self.alive[:, :, None]
        if self.rule.window:
            hidden |= ages >= self.rule.window
        logits = blocked.logits(queries, self.keys, self.rule).masked_fill_(hidden[:, :, None], -torch.inf)
        weights = self.rule.softmax(logits if self.bias is None else logits + self.bias)
        return weights.masked_fill_(hidden[:, :, None], 0).sum(3).mean(2)  # an old query may see no live entry

    @property
    def newest(self) -> Tensor:
        return self.held.positions[:, :1, self.old + self.fed - 1, None]

    def evict(self, scores: Tensor, budget: Budget) -> None:
        rank = self.alive.cumsum(-1)
        candidates = self.alive & (rank > budget.sinks) & (rank <= self.count - budget.recent)
        scores = torch.where(candidates, scores, torch.inf)
        if self.rule.window:  # what no later token can see goes first
            scores.masked_fill_(self.alive & (self.newest - self.held.positions >= self.rule.window - 1), -torch.inf)
        excess = self.count - budget.total
        # Both take the earliest of equal scores, so ties favour the later entry.
        victims = scores.argmin(-1, keepdim=True) if excess == 1 else scores.argsort(stable=True)[..., :excess]
        self.alive.scatter_(-1, victims, False)
        self.last_seen.scatter_(-1, victims, self.fed - 1)
        self.count = budget.total

    def output(self, evicted_within: bool) -> Tensor:
        rows, kv_heads = self.keys.shape[:2]
        hidden = self._unseen
        if evicted_within:
            hidden = hidden | (self.last_seen[:, :, None] < torch.arange(self.size, device=hidden.device)[:, None])
        q = self.q.reshape(rows * kv_heads, -1, *self.q.shape[2:])
        k, v, hidden = (x.flatten(0, 1)[:, None] for x in (self.keys, self.held.values, hidden))
        bias = None if self.bias is None else self.bias.flatten(0, 1)
        out, log_totals = blocked.partial_attention(q, k, v, self.rule, hidden, bias)
        return self.rule.drained(out.reshape(self.q.shape), log_totals.reshape(self.q.shape[:3]))

    def live_places(self) -> Tensor:
        """(rows, KV heads, count), in order."""
        return self.alive.byte().argsort(descending=True, stable=True)[..., : self.count]

    def survivors(self) -> Held:
        if self.count == self.old + self.size:
            return self.held
        return self.held.take(self.live_places())
