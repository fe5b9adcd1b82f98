"""Attention in PyTorch, a block of queries at a time, so that no n x n matrix exists."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kv_lm_eval.engine.kernels.interface import AttentionRule

QUERY_BLOCK = 256
_WEIGHT_ROWS = 64


def logits(q: Tensor, k: Tensor, rule: AttentionRule) -> Tensor:
    """(batch, KV heads, group, queries, keys) in float32. Keys are never repeated for a group."""
    batch, _, queries, d = q.shape
    scores = (q.float() * rule.scale).reshape(batch, k.shape[1], -1, d) @ k.float().mT
    if rule.softcap:
        scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
    return scores.unflatten(2, (-1, queries))


def partial_attention(
    q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, hidden: Tensor | None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Attention over some of a query's keys: (batch, heads, queries, d), and the log-sum-exp that weighs it.

    `hidden` is (batch or 1, 1, queries, keys). Its penalty is finite, so a query that sees nothing here gets a
    vanishing weight and no NaN. `bias` is (batch, 1, 1, keys).
    """
    if q.device.type == "cpu" and not rule.softcap:
        mask = None if hidden is None else q.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(q.dtype).min / 2)
        mask = mask if bias is None else (bias if mask is None else mask + bias).to(q.dtype)
        # The kernel behind SDPA, called directly because SDPA drops the log-sum-exp.
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=rule.scale)
    scores = logits(q, k, rule)
    if bias is not None:
        scores += bias[:, :, None]
    if hidden is not None:
        scores.masked_fill_(hidden[:, :, None], -1e30)
    out = scores.softmax(-1).flatten(2, 3).to(v.dtype) @ v
    return out.view(q.shape), scores.logsumexp(-1).flatten(1, 2)


def self_attention(
    q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, tree: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Each token over itself and earlier ones. q holds the sequences' last queries.

    `tree` gives the tokens' positions and ends (see Layout), (batch, n) each.
    """
    length = k.shape[2]
    index, skipped = torch.arange(length, device=q.device), length - q.shape[2]
    parts = []
    for first in range(skipped, length, QUERY_BLOCK):
        rows = slice(first, first + QUERY_BLOCK)
        columns = slice(max(0, first - rule.window + 1) if rule.window and not tree else 0, rows.stop)
        hidden = (index[rows, None] < index[columns])[None]
        if tree:
            hidden = hidden | (index[rows, None] >= tree[1][:, None, columns])
        if rule.window:
            positions = tree[0] if tree else index[None]
            hidden = hidden | (positions[:, rows, None] - positions[:, None, columns] >= rule.window)
        queries = q[:, :, first - skipped : rows.stop - skipped]
        parts.append(partial_attention(queries, k[:, :, columns], v[:, :, columns], rule, hidden[:, None]))
    if len(parts) == 1:
        return parts[0]
    outputs, log_totals = zip(*parts, strict=True)
    return torch.cat(outputs, 2), torch.cat(log_totals, 2)


def causal_weights(q: Tensor, k: Tensor, rule: AttentionRule) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields (rows, columns, weights), with weights as (batch, KV heads, group, rows, columns).

    q holds the sequences' last queries.
    """
    length = k.shape[2]
    skipped = length - q.shape[2]
    k = k.float().contiguous()
    index = torch.arange(length, device=k.device)
    for first in range(skipped, length, _WEIGHT_ROWS):
        end = min(first + _WEIGHT_ROWS, length)
        start = max(0, first - rule.window + 1) if rule.window else 0
        scores = logits(q[:, :, first - skipped : end - skipped], k[:, :, start:end], rule)
        scores[..., first - start :].masked_fill_(index[first:end, None] < index[first:end], -torch.inf)
        if rule.window:
            scores.masked_fill_(index[first:end, None] - index[start:end] >= rule.window, -torch.inf)
        yield slice(first, end), slice(start, end), rule.softmax(scores)


def column_sums(q: Tensor, k: Tensor, rule: AttentionRule) -> Tensor:
    sums = k.new_zeros(k.shape[:3], dtype=torch.float32)
    for _, columns, weights in causal_weights(q, k, rule):
        sums[..., columns] += weights.flatten(2, 3).sum(2)
    return sums / (q.shape[1] // k.shape[1])
