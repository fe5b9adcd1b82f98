"""Caches that are cut while tokens are fed: online settings and chunked prefill.

Each row has a private copy. When the inputs are known, a layer works out all the evictions of a block of tokens and
then attends in one masked pass, so text needs no token loop through the whole model. Decoding is a block of one.
At each cut the method sees only the entries that are alive then, unless its `score` is marked `per_entry`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.blocks import Block, Held
from kv_lm_eval.engine.kernels import AttentionRule
from kv_lm_eval.engine.randomness import entry_noise
from kv_lm_eval.engine.recurrence import Runs, States
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.routing import Pass
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Budget, Compressor, Eviction, Layer, Setting
from kv_lm_eval.methods.mistakes import check_scores, checked_compress, checked_split, lent, refuse_nan_scores

_BLOCK = 128
Cuts = dict[int, Budget]  # by the number of a pass's or block's tokens that precede the cut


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
        assert isinstance(setting.method, Compressor)
        self.anatomy, self.setting, self.method = anatomy, setting, setting.method
        self.held, self.states, self.seeds, self.seen = held, states, seeds, seen
        self._start, self._context = schedule.start, schedule.stop
        self._cut_layers = anatomy.cut_layers(setting)
        self._counts = [held[self._cut_layers[0]].positions.shape[2]]  # entries in a cut layer after each token
        self._first_shrunk = 2**62
        self._queries: dict[int, Tensor] = {}  # per layer, the newest ones of earlier blocks
        self._per_entry = getattr(self.method, "scores_per_entry", False) and not self.method.recompresses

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

    def _cut_after(self, seen: int, entries: int) -> Budget | None:
        """The budget of the cut that follows `seen` tokens, if there is one and it has work with these `entries`."""
        method, beyond = self.method, seen - self._context
        period, elapsed = (method.prefill_chunk, seen) if beyond <= 0 else (method.decode_interval, beyond)
        if beyond and (period is None or elapsed % period):
            return None
        visible = self.anatomy.layers[self._cut_layers[0]].visible(seen if method.online else self._context)
        total = min(self.setting.total(visible), visible)
        budget = checked_split(method, visible, total)
        if entries > budget.total:
            return budget
        return budget.at_most(entries) if entries > total and method.recompresses else None  # it may change them all

    def _plan(self, count: int) -> tuple[Tensor, Cuts]:
        """Takes the next `count` tokens: their positions, (rows, count), and the cuts among them."""
        cuts = {}
        for fed in range(1, count + 1):
            entries = self._counts[-1] + 1
            if budget := self._cut_after(self._start + len(self._counts), entries):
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
            block = Block(held, q[:, :, start:end], rule, keys, biased=self.method.recompresses)
            self.held[layer] = self._cut(layer, block, own)
            outputs.append(block.output(evicted_within=min(own, default=block.size) < block.size))
            if rule.window and layer not in self._cut_layers:
                self.held[layer] = Held(*(x[:, :, 1 - rule.window :] for x in self.held[layer]))
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]

    def _layer(
        self, layer: int, block: Block, held: Held, queries: Tensor, attention: Callable[[int], Tensor]
    ) -> Layer:
        """`held` as the method sees it. `attention(last)` is what those entries get from the last of the `queries`."""
        method = self.method

        def column_sums(last: int | None) -> Tensor:
            if last is None and method.accumulates:
                return held.totals
            if last is None and not type(method).recompresses:
                raise UsageError(f"Online, {method.shown_name()} needs accumulates = True to call layer.attention().")
            if last is not None and last > 1 and self._per_entry:
                raise UsageError(f"{method.shown_name()}.score reads several queries, so it cannot be @per_entry.")
            if last is not None and last > 1 and last > method.queries_read(block.count):
                raise UsageError(
                    f"Online, {method.shown_name()} calls layer.attention(last={last}), so its queries_read must "
                    f"return at least {last}."
                )
            return attention(last or 1)

        def random() -> Tensor:
            return entry_noise(self.seeds, layer, held.positions, block.newest)

        scale, rotation = block.rule.scale, self.anatomy.layers[layer].rotation
        return Layer(
            held.keys, held.values, queries, held.positions, scale, layer, rotation, held.bias, column_sums, random
        )

    def _fed_queries(self, layer: int, block: Block) -> Tensor:
        """The newest that have been fed, as many as the method reads."""
        read = max(1, self.method.queries_read(block.count))
        earlier = self._queries.get(layer, block.q[:, :, :0])
        own = block.q if block.fed == block.size else block.q[:, :, : block.fed]
        return torch.cat([earlier, own], 2)[:, :, -read:]

    def _live_layer(self, layer: int, block: Block, queries: Tensor, places: Tensor | None) -> Layer:
        """Exactly the entries that are in the cache now. They lie at `places` in the block, or are all of it."""
        held = block.held if places is None else block.held.take(places)

        def attention(last: int) -> Tensor:
            sums = block.newest_attention() if last == 1 else block.attention_from(queries[:, :, -last:])
            return sums if places is None else sums.gather(2, places)

        return self._layer(layer, block, held, queries, attention)

    def _evict_per_entry(self, layer: int, block: Block, cuts: Cuts) -> None:
        """One view of the whole block serves all its cuts."""
        method = self.method
        assert isinstance(method, Eviction)
        view = self._layer(layer, block, block.held, block.q, lambda _: block.newest_attention())
        for fed, budget in cuts.items():
            block.feed(fed, method.accumulates)
            if method.built_in:
                block.evict(method.score(view, budget.recent), budget)
                continue
            with lent(method, replace(view, queries=block.q[:, :, fed - 1 : fed], _shared={})) as own:
                scores = method.score(own, budget.recent)
            check_scores(method, "score", scores, view, range(view.length, view.length + 1))
            refuse_nan_scores(method, scores[block.alive], view)
            block.evict(scores.float().nan_to_num(), budget)  # infinities are the block's own marks

    def _evict_by_ranking(self, layer: int, block: Block, cuts: Cuts) -> None:
        method = self.method
        assert isinstance(method, Eviction)
        for fed, budget in cuts.items():
            block.feed(fed, method.accumulates)
            places = block.live_places()
            with lent(method, self._live_layer(layer, block, self._fed_queries(layer, block), places)) as live:
                best_first = places.gather(2, method.ranking(live, budget))
            ranks = torch.arange(best_first.shape[2], dtype=torch.float32, device=places.device).expand_as(best_first)
            block.evict(torch.zeros_like(block.held.totals).scatter_(2, best_first, -ranks), budget)

    def _recompress(self, layer: int, block: Block, budget: Budget) -> Held:
        """The cut is at the block's end."""
        live = self._live_layer(layer, block, self._queries[layer], None)
        entries = checked_compress(self.method, live, budget, needs_even=True)
        positions = block.held.positions.gather(2, entries.indices)
        totals = block.held.totals.gather(2, entries.indices) if self.method.accumulates else None
        return Held.fresh(entries.keys, entries.values, positions, totals, entries.bias)

    def _cut(self, layer: int, block: Block, cuts: Cuts) -> Held:
        """Feeds the block, and gives what is left after it."""
        method = self.method
        if cuts and not method.recompresses:
            (self._evict_per_entry if self._per_entry else self._evict_by_ranking)(layer, block, cuts)
        block.feed(block.size, method.accumulates and layer in self._cut_layers)
        if layer in self._cut_layers and not self._per_entry:
            self._queries[layer] = self._fed_queries(layer, block)
        if cuts and method.recompresses:
            return self._recompress(layer, block, cuts[block.size])
        return block.survivors()
