"""Caches that are cut while tokens are fed: online settings and chunked prefill.

Each row has a private copy. When the inputs are known, a layer works out all the evictions of a block of tokens and
then attends in one masked pass, so text needs no token loop through the whole model. Decoding is a block of one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.kernels import AttentionRule, blocked
from kv_lm_eval.engine.randomness import entry_noise
from kv_lm_eval.engine.recurrence import Runs, States
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.routing import Pass
from kv_lm_eval.methods import Budget, Eviction, Layer, Setting

_BLOCK = 128
Cuts = dict[int, Budget]  # by the number of a pass's or block's tokens that precede the cut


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


class _Block:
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

    def column_sums(self, last: int | None) -> Tensor:
        return self.held.totals if last is None else self._attention(slice(self.fed - last, self.fed))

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

    def survivors(self) -> Held:
        if self.count == self.old + self.size:
            return self.held
        return self.held.take(self.alive.byte().argsort(descending=True, stable=True)[..., : self.count])


class Stream:
    """Rows that are cut at the same moments to the same budgets."""

    def __init__(
        self,
        anatomy: Anatomy,
        setting: Setting,
        held: list[Held],
        states: States,
        seeds: Tensor,
        seen: Tensor,
        schedule: range,
    ) -> None:
        """`seen` is each row's next position. `schedule` is the first row's, up to its context's length."""
        assert isinstance(setting.method, Eviction)
        self.anatomy, self.setting, self.method = anatomy, setting, setting.method
        self.held, self.states, self.seeds, self.seen = held, states, seeds, seen
        self._start, self._context = schedule.start, schedule.stop
        self._cut_layers = anatomy.cut_layers(setting)
        self._counts = [held[self._cut_layers[0]].positions.shape[2]]  # entries in a cut layer after each token
        self._first_shrunk = 2**62
        self._queries: dict[int, Tensor] = {}  # per layer, the newest ones

    @classmethod
    def empty(cls, anatomy: Anatomy, setting: Setting, seeds: Tensor, length: int) -> "Stream":
        """For contexts of `length` tokens that are yet to be fed."""
        held = []
        for layer in anatomy.layers:
            keys = torch.empty(len(seeds), layer.kv_heads, 0, layer.head_dim, dtype=layer.dtype, device=layer.device)
            held.append(Held.fresh(keys, keys, keys[..., 0]))
        return cls(
            anatomy, setting, held, anatomy.recurrence.zeros(len(seeds)), seeds, torch.zeros_like(seeds), range(length)
        )

    def __len__(self) -> int:
        return len(self.seeds)

    def keep(self, places: Sequence[int]) -> None:
        rows, self.states = self.seen.new_tensor(places), self.states.take(places)
        self.held = [Held(*(x[rows.to(x.device)] for x in held)) for held in self.held]
        self._queries = {layer: queries[rows.to(queries.device)] for layer, queries in self._queries.items()}
        self.seeds, self.seen = self.seeds[rows], self.seen[rows]

    def size(self, length: int, fed: int, shrunk: bool) -> CacheSize:
        """The cache of a row whose context had `length` tokens, as it was `fed` tokens later."""
        held = [layer.visible(length + fed) for layer in self.anatomy.layers]
        for layer in self._cut_layers:
            held[layer] = min(held[layer], self._counts[fed])
        return self.anatomy.size(held, length + fed, shrunk or self._first_shrunk <= fed)

    def _budget_after(self, seen: int) -> Budget | None:
        method, beyond = self.method, seen - self._context
        period, elapsed = (method.prefill_chunk, seen) if beyond <= 0 else (method.decode_interval, beyond)
        if beyond and (period is None or elapsed % period):
            return None
        visible = self.anatomy.layers[self._cut_layers[0]].visible(seen if method.online else self._context)
        return method.split(visible, min(self.setting.total(visible), visible))

    def _plan(self, count: int) -> tuple[Tensor, Cuts]:
        """Takes the next `count` tokens: their positions, (rows, count), and the cuts that evict something."""
        cuts = {}
        for fed in range(1, count + 1):
            entries, budget = self._counts[-1] + 1, self._budget_after(self._start + len(self._counts))
            if budget and entries > budget.total:
                cuts[fed], entries = budget, budget.total
                self._first_shrunk = min(self._first_shrunk, len(self._counts)) if budget.shrunk else self._first_shrunk
            self._counts.append(entries)
        positions = self.seen[:, None] + torch.arange(count, device=self.seen.device)
        self.seen = self.seen + count
        return positions, cuts

    def next_pass(self, count: int) -> Pass:
        """It feeds each row `count` tokens, row after row."""
        positions, cuts = self._plan(count)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            queries, keys, values = (x.unflatten(1, positions.shape).transpose(0, 1) for x in (q, k, v))
            new = Held.fresh(keys, values, positions.to(k.device)[:, None].expand(keys.shape[:3]))
            return self._attend(layer, queries, new, cuts, rule).transpose(1, 2).flatten(0, 1)

        return Pass(positions.flatten(), attend, [Runs(self.states, range(len(self)), [count] * len(self))])

    def _attend(self, layer: int, q: Tensor, new: Held, cuts: Cuts, rule: AttentionRule) -> Tensor:
        """q is (rows, heads, count, d), and so is the result."""
        cuts = cuts if layer in self._cut_layers else {}
        rerotate = self.method.rerotate and layer in self._cut_layers
        # Renumbering and recompressing change all entries at each cut, so no block may span one.
        ends = sorted(
            {*range(_BLOCK, q.shape[2], _BLOCK), q.shape[2], *(cuts if rerotate or self.method.recompresses else ())}
        )
        outputs = []
        for start, end in zip([0, *ends], ends, strict=False):
            own = {fed - start: cuts[fed] for fed in range(start + 1, end + 1) if fed in cuts}
            held = self.held[layer].followed_by(Held(*(x[:, :, start:end] for x in new)))
            rotation = self.anatomy.layers[layer].rotation
            keys = (
                rotation.renumber(held.keys, held.positions, held.positions[..., -1:] + 1)
                if rerotate and rotation
                else held.keys
            )
            block = _Block(held, q[:, :, start:end], rule, keys, biased=self.method.recompresses)
            self.held[layer] = (self._recompress if self.method.recompresses else self._evict)(layer, block, own)
            outputs.append(block.output(evicted_within=min(own, default=block.size) < block.size))
            if rule.window and layer not in self._cut_layers:
                self.held[layer] = Held(*(x[:, :, 1 - rule.window :] for x in self.held[layer]))
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]

    def _view(self, layer: int, block: _Block, queries: Tensor, column_sums: Callable[[int | None], Tensor]) -> Layer:
        held, rotation = block.held, self.anatomy.layers[layer].rotation

        def random() -> Tensor:
            return entry_noise(self.seeds, layer, held.positions, block.newest)

        return Layer(
            held.keys,
            held.values,
            queries,
            held.positions,
            block.rule.scale,
            layer,
            rotation,
            held.bias,
            column_sums,
            random,
        )

    def _evict(self, layer: int, block: _Block, cuts: Cuts) -> Held:
        accumulate = self.method.accumulates and layer in self._cut_layers
        view = self._view(layer, block, block.q, block.column_sums)
        for fed, budget in cuts.items():
            block.feed(fed, accumulate)
            block.evict(self.method.score(view, budget.recent), budget)
        block.feed(block.size, accumulate)
        return block.survivors()

    def _recompress(self, layer: int, block: _Block, cuts: Cuts) -> Held:
        """The only cut, if there is one, is at the block's end."""
        block.feed(block.size, accumulate=False)
        queries = torch.cat([self._queries.get(layer, block.q[:, :, :0]), block.q], 2)
        self._queries[layer] = queries = queries[:, :, -self.method.queries_read(block.count) :]
        if not cuts:
            return block.held
        entries = self.method.compress(
            self._view(layer, block, queries, lambda _: block.column_sums(1)), cuts[block.size]
        )
        return Held.fresh(
            entries.keys, entries.values, block.held.positions.gather(2, entries.indices), bias=entries.bias
        )
