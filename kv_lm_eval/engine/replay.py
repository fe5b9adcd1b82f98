"""KVzip's and KVgrad's scores: the model repeats its context a chunk at a time, against the whole cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kv_lm_eval.chat import reply_header
from kv_lm_eval.engine.batching import Context
from kv_lm_eval.engine.gradients import attend_by_age, frozen
from kv_lm_eval.engine.kernels import AttentionRule, blocked
from kv_lm_eval.engine.requests import Tokens
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Setting
from kv_lm_eval.methods.kvzip import KVzip

_INSTRUCTION = "\n\nCopy out the text above word for word"
_CUE_TOKENS, _QUERY_BLOCK = 8, 128


def replay_tokens(tokenizer: Any, context: Tokens, chunk: range, first: bool) -> list[int]:
    if tokenizer is None:
        raise UsageError("A replay needs a tokenizer: Engine(model, tokenizer).")
    turn = reply_header(tokenizer) if tokenizer.chat_template else "\n"
    opening, turn_tokens = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in (_INSTRUCTION + ("." if first else ", resuming after "), turn)
    )
    cue = () if first else context[max(0, chunk.start - _CUE_TOKENS) : chunk.start]
    return [*opening, *cue, *turn_tokens, *context[chunk.start : chunk.stop]]


@dataclass
class _Seen:
    """One layer during one replay."""

    q: Tensor  # (1, heads, tokens, d)
    k: Tensor
    rule: AttentionRule
    projection: Any = None  # the module that takes attention's output
    projected: Any = None  # its output


@contextmanager
def _watching(model: Any, seen: list[_Seen], layers: int) -> Iterator[list[Tensor]]:
    """Notes each layer's output projection, and yields a list that gets the last layer's output."""
    last: list[Tensor] = []

    def note(module: Any, _: Any, output: Tensor) -> None:
        if seen and seen[-1].projection is None:
            seen[-1].projection, seen[-1].projected = module, output

    blocks = next(
        each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList) and len(each) == layers
    )
    with ExitStack() as hooks, frozen(model), torch.enable_grad():
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_()))
        hooks.enter_context(
            blocks[-1].register_forward_hook(lambda _, __, out: last.append(out if isinstance(out, Tensor) else out[0]))
        )
        for module in blocks.modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                hooks.enter_context(module.register_forward_hook(note))
        yield last


def _projected_norms(seen: _Seen, values: Tensor) -> Tensor:
    """|O v| for each query head's slice O of the output projection, as (KV heads, group, entries)."""
    heads, d = seen.q.shape[1], seen.q.shape[3]
    basis = torch.eye(heads * d + 1, heads * d, dtype=values.dtype, device=values.device)  # its last row finds the bias
    images = seen.projection(basis[None])[0].float()
    slices = (images[:-1] - images[-1]).view(len(values), -1, d, images.shape[1])
    wide = values[:, None].float()
    return (wide @ (slices @ slices.mT) * wide).sum(-1).clamp(min=0).sqrt()


def _peak_attention(seen: _Seen, keys: Tensor, query_weights: Tensor | None) -> Tensor:
    """The most that any replay query gives each of `keys`, as (KV heads, group, entries)."""
    count, total = keys.shape[1], seen.q.shape[2]
    every, index = torch.cat([keys[None], seen.k], 2), torch.arange(total, device=keys.device)
    peaks: list[Tensor] = []
    for rows in index.split(_QUERY_BLOCK):
        end = len(peaks) * _QUERY_BLOCK + len(rows)
        logits = blocked.logits(seen.q[:, :, rows], every[:, :, : count + end], seen.rule)[0]
        logits[..., count:].masked_fill_(rows[:, None] < index[:end], -torch.inf)
        weights = seen.rule.softmax(logits[None])[0, ..., :count]
        peaks.append((weights if query_weights is None else weights * query_weights[rows, None]).amax(2))
    return torch.stack(peaks).amax(0)


def _replay(
    runtime: Runtime, cache: Sequence[tuple[Tensor, Tensor]], tokens: list[int], gradients: bool
) -> tuple[list[_Seen], list[Any]]:
    """Each layer's queries and keys, and with `gradients` each query's weight."""
    model, length, seen = runtime.model, cache[0][0].shape[1], list[_Seen]()
    positions = torch.arange(length + len(tokens), device=model.device)
    ages = (positions[length:, None] - positions)[None, None]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        seen.append(_Seen(q[None].detach(), k[None].detach(), rule))
        keys, values = (torch.cat(pair, 1)[None] for pair in zip(cache[layer], (k, v), strict=True))
        return attend_by_age(q[None], keys, values, ages.to(q.device), rule)[0].transpose(0, 1)

    if not gradients:
        model.feed(model.tensor(tokens), positions[length:], attend)
        return seen, [None] * len(seen)
    with _watching(model.model, seen, len(cache)) as last:
        model.hidden(model.tensor(tokens), positions[length:], attend)
        slopes = torch.autograd.grad(last[0].float().square().sum(), [each.projected for each in seen])
    return seen, [slope.float().norm(dim=-1).flatten() for slope in slopes]


def _replays(tokenizer: Any, context: Tokens, method: KVzip) -> dict[range, list[int]]:
    """For each chunk of the context, the tokens that have the model repeat it."""
    sinks = min(method.num_sink, len(context) - 1)
    replays = {}
    for start in range(sinks, len(context), method.chunk):
        chunk = range(start, min(start + method.chunk, len(context)))
        replays[chunk] = replay_tokens(tokenizer, context, chunk, first=start == sinks)
    return replays


def replay_fits(runtime: Runtime, context: Context, setting: Setting) -> bool:
    """False if the setting would replay this context past the model's positions, window or RoPE switch."""
    anatomy, method = runtime.anatomy, setting.method
    if not (isinstance(method, KVzip) and anatomy.allot(setting, len(context.tokens)).cuts):
        return True
    needed = len(context.tokens) + max(map(len, _replays(runtime.tokenizer, context.tokens, method).values()))
    windows = [anatomy.layers[index].window for index in anatomy.compressed]
    limits = [anatomy.max_length, *windows, None if context.long_rope else anatomy.rope_switch]
    return all(needed <= limit for limit in limits if limit)


def replay_scores(runtime: Runtime, context: Tokens, method: KVzip) -> list[Tensor]:
    """(1, KV heads, n) per layer. It has a prefill of its own, whose cache it leaves unchanged."""
    model, length = runtime.model, len(context)
    replays = _replays(runtime.tokenizer, context, method)
    sinks = next(iter(replays)).start
    cache: list[tuple[Tensor, Tensor]] = []

    def remember(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        cache.append((k.contiguous(), v.contiguous()))
        return runtime.backend.causal(q[None], k[None], v[None], rule)[0]

    model.feed(model.tensor(context), torch.arange(length, device=model.device), remember)
    scores = [torch.full((1, len(keys), length), -torch.inf, device=keys.device) for keys, _ in cache]
    for chunk, tokens in replays.items():
        span = slice(chunk.start, chunk.stop)
        for (keys, values), own, seen, weights in zip(
            cache, scores, *_replay(runtime, cache, tokens, method.uses_gradients), strict=True
        ):
            peaks = _peak_attention(seen, torch.cat([keys[:, :sinks], keys[:, span]], 1), weights)[..., sinks:]
            own[0, :, span] = (
                peaks * _projected_norms(seen, values[:, span]) if method.uses_gradients else peaks
            ).amax(1)
    return scores
