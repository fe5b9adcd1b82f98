"""A method on given queries, keys and values, with attention worked out the plain way."""

import torch

from kv_lm_eval import Setting
from kv_lm_eval.methods import Layer


def causal_logits(queries, keys, scale):
    """(batch, KV heads, group, queries, keys). The queries are the sequence's last."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    index = torch.arange(keys.shape[2])
    future = index[-queries.shape[2] :, None] < index
    return (scale * grouped @ keys[:, :, None].mT).masked_fill(future, -torch.inf)


def plain_layer(queries, keys, values, scale=0.5, draws=None, rotation=None):
    def column_sums(last):
        observed = queries if last is None else queries[:, :, -last:]
        return causal_logits(observed, keys, scale).softmax(-1).sum(3).mean(2)

    positions = torch.arange(keys.shape[2]).expand(keys.shape[:3])
    return Layer(keys, values, queries, positions, scale, 0, rotation, column_sums=column_sums, random=lambda: draws)


def cut(text, layer, index=0, layers=1):
    """What the setting keeps, if `layer` is number `index` of `layers`."""
    setting = Setting.parse(text)
    return setting.method.compress(layer, setting.allot(layer.length, layers)[index])


def kept_by_head(entries):
    """The first sequence's positions."""
    if entries.lengths is None:
        return entries.indices[0].tolist()
    return [run.tolist() for run in entries.indices[0].split(entries.lengths[0].tolist())]
