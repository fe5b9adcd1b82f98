"""Online eviction the slow, plain way: the stock model, one token at a time, on its own cache."""

import inspect

import torch
from transformers import DynamicCache


class TokenLoop:
    """For models whose layers all keep the same number of entries, or with SDPA, whose masks are then unused."""

    def __init__(self, model, name, budget, sinks=0, recent=0, skip=()):
        """`budget(seen)` gives B, and `recent` may be a function of B. `name` may be one that scores a layer's keys."""
        self.model, self.name, self.budget, self.sinks, self.skip = model, name, budget, sinks, skip
        self.recent = recent if callable(recent) else lambda _: recent
        self.cache, self.seen, self.totals = DynamicCache(), 0, {}
        self.argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.no_grad()
    def feed(self, tokens, cut=True):
        watch = self.name in ("h2o", "tova")
        positions = torch.arange(self.seen, self.seen + len(tokens))[None]
        output = self.model(
            torch.tensor([tokens]), position_ids=positions, output_attentions=watch, **{self.argument: self.cache}
        )
        self.seen += len(tokens)
        for index, layer in enumerate(self.cache.layers):
            keys = layer.keys[0]
            scores = {"keep_low": -1, "keep_high": 1}.get(self.name, 0) * keys.norm(dim=-1)
            if callable(self.name):
                scores = self.name(keys)
            if watch:
                attention = output.attentions[index][0].unflatten(0, (len(keys), -1)).mean(1)
                totals = attention.sum(1)
                totals[:, : totals.shape[1] - len(tokens)] += self.totals.get(index, 0)
                self.totals[index] = totals
                scores = totals.clone() if self.name == "h2o" else attention[:, -1].mean(0).repeat(len(keys), 1)
            total = self.budget(self.seen)
            if cut and index not in self.skip and keys.shape[1] > total:
                scores[:, : self.sinks] = scores[:, keys.shape[1] - self.recent(total) :] = torch.inf
                kept = scores.argsort(stable=True)[:, -total:].sort().values
                wide = kept[None, :, :, None].expand(-1, -1, -1, keys.shape[-1])
                layer.keys, layer.values = layer.keys.gather(2, wide), layer.values.gather(2, wide)
                if watch:
                    self.totals[index] = self.totals[index].gather(1, kept)
        return output.logits[0].log_softmax(-1)

    def score(self, context, tail, chunk=None, interval=1):
        """`interval=None` leaves the tail uncut."""
        step = chunk or len(context)
        for first in range(0, len(context) - 1, step):
            self.feed(context[:-1][first : first + step])
        fed = [context[-1], *tail[:-1]]
        cuts = [bool(interval) and (at + 1) % interval == 0 for at in range(len(fed))]
        return [float(self.feed([token], cut)[0, target]) for token, target, cut in zip(fed, tail, cuts, strict=True)]
