"""Forward passes with gradients, for methods that are trained or that score by them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.kernels import AttentionRule, blocked, named_backend
from kv_lm_eval.engine.kernels.interface import WITHOUT_CUDNN
from kv_lm_eval.engine.routing import IMPLEMENTATION, RoutedModel, using_attention
from kv_lm_eval.methods import Entries, Layer


@contextmanager
def frozen(model: Any) -> Iterator[None]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        with using_attention(model, IMPLEMENTATION):
            yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def attend_by_age(q: Tensor, k: Tensor, v: Tensor, ages: Tensor, rule: AttentionRule) -> Tensor:
    """Attention that autograd can follow. `ages`, (batch, 1 or KV heads, queries, keys), are position differences."""
    hidden, group = (ages < 0) | (ages >= (rule.window or 2**31 - 1)), q.shape[1] // k.shape[1]
    if not rule.softcap and rule.sinks is None:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        hidden = hidden.repeat_interleave(group, 1) if hidden.shape[1] > 1 else hidden
        with sdpa_kernel(WITHOUT_CUDNN):
            return F.scaled_dot_product_attention(q, k, v, ~hidden, scale=rule.scale)
    logits = blocked.logits(q, k, replace(rule, softcap=None))  # its own cap works in place, which autograd forbids
    capped = rule.softcap * (logits / rule.softcap).tanh() if rule.softcap else logits
    weights = rule.softmax(capped.masked_fill(hidden[:, :, None], -torch.inf))
    return (weights.flatten(2, 3).to(v.dtype) @ v).view(q.shape)


def continuation_loss(
    model: Any, anatomy: Anatomy, tokens: Tensor, prefix: int, compress: Callable[[Layer], Entries]
) -> Tensor:
    """The mean loss of (batch, length) tokens after the first `prefix` + 1, when the first `prefix` are compressed.

    The model must be `frozen`.
    """
    anatomy.refuse_recurrence("Training lst")
    routed, batch = RoutedModel(model, len(anatomy.layers)), len(tokens)
    tokens, positions = tokens.to(routed.device), torch.arange(tokens.shape[1] - 1, device=routed.device)
    backend, layers = named_backend("pytorch"), list[Layer]()

    def by_row(packed: Tensor) -> Tensor:
        return packed.unflatten(1, (batch, -1)).transpose(0, 1)

    def prefill(index: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        places = positions[:prefix].to(k.device).expand(batch, len(k), -1)
        layers.append(Layer(by_row(k), by_row(v), by_row(q), places, rule.scale, index))
        return backend.causal(by_row(q), by_row(k), by_row(v), rule).flatten(0, 1)

    def carry_on(index: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        layer, own = layers[index], positions[prefix:].to(k.device)
        held = compress(layer) if index in anatomy.compressed else layer.take(layer.positions)
        keys, values = torch.cat([held.keys, by_row(k)], 2), torch.cat([held.values, by_row(v)], 2)
        ages = own[:, None] - torch.cat([held.indices, own.expand(batch, len(k), -1)], 2)[:, :, None]
        return attend_by_age(by_row(q), keys, values, ages, rule).transpose(1, 2).flatten(0, 1)

    with torch.no_grad():
        routed.feed(tokens[:, :prefix].flatten(), positions[:prefix].repeat(batch), prefill)
    logits = routed.logits(tokens[:, prefix:-1].flatten(), positions[prefix:].repeat(batch), carry_on)
    return F.cross_entropy(logits.float(), tokens[:, prefix + 1 :].flatten().to(logits.device))
