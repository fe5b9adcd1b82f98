"""Learns a model's anatomy at load, and refuses what the engine cannot run exactly."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kv_lm_eval.engine.anatomy import Anatomy, LayerShape
from kv_lm_eval.engine.kernels import AttentionRule
from kv_lm_eval.engine.positions import is_full_attention, position_limit, rope_variants
from kv_lm_eval.engine.recurrence import find_recurrence
from kv_lm_eval.engine.requests import Request
from kv_lm_eval.engine.routing import IMPLEMENTATION, RoutedModel, ignore_context, input_device, using_attention
from kv_lm_eval.errors import NonFiniteLogitsError, UnsupportedModelError, UsageError
from kv_lm_eval.methods.rotation import candidate_rotations, find_rotation

_PROBE_LENGTH = 24
_PROBE_CONTEXTS = (15, 6)
_ROUNDING_MARGIN = 4
# Others, such as sparse or chunked attention, pass a short trial and differ on long texts.
_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "attention", "hybrid", "hybrid_sliding"),
    *("linear_attention", "conv", "mamba", "mlp", "moe"),
}
_CACHE_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


@contextmanager
def refusing_by_name(model: Any) -> Iterator[None]:
    """Names the model in a refusal. A model that fails on the engine's inputs is refused too."""
    try:
        yield
    except (torch.OutOfMemoryError, NonFiniteLogitsError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, UsageError) else f"it failed a trial run ({error!r})"
        raise UnsupportedModelError(
            f"Cannot compress {type(model).__name__} (model type {model.config.model_type}): {reason}."
        ) from error


@dataclass(frozen=True)
class Probe:
    """Two short texts, with the stock model's answer."""

    tokens: Tensor  # (2, length)
    logits: Tensor
    noisy_logits: Tensor  # with rounding noise on the output of every module that has weights
    cache: Any
    attention: str  # the stock implementation that gave them

    @classmethod
    def run(cls, model: Any) -> "Probe":
        config = model.config.get_text_config()
        _check_config(model, config)
        # The middle of the vocabulary holds no special tokens.
        vocabulary = model.get_input_embeddings().weight.shape[0]
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocabulary // 4, vocabulary // 2, (2, _PROBE_LENGTH // 3), generator=generator)
        tokens = tokens.repeat(1, 3)  # a model that copies them depends on positions and on all its context
        # Stock SDPA ignores or rejects a softcap.
        stock = "eager" if getattr(config, "attn_logit_softcapping", None) else model.config._attn_implementation
        ids = tokens.to(input_device(model))
        with using_attention(model, stock):
            output = model(input_ids=ids, use_cache=True)
            with rounding_noise(model, generator):
                noisy = model(input_ids=ids, use_cache=False)
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return cls(tokens, output.logits.float().cpu(), noisy.logits.float().cpu(), cache, stock)

    @property
    def requests(self) -> list[Request]:
        texts = zip(self.tokens.tolist(), _PROBE_CONTEXTS, strict=True)
        return [Request(text[:split], text[split:], scored_context=split - 1) for text, split in texts]

    def compare(self, logprobs: list[list[float]]) -> None:
        """Allows a few times the change that rounding noise makes in this model, in its dtype."""
        expected, noisy = (
            logits[:, :-1].log_softmax(-1).gather(2, self.tokens[:, 1:, None])[..., 0]
            for logits in (self.logits, self.noisy_logits)
        )
        error = float((torch.tensor(logprobs) - expected).abs().mean())
        allowed = _ROUNDING_MARGIN * float((noisy - expected).abs().mean()) + 1e-5
        if not error <= allowed:
            raise UnsupportedModelError(f"its log-probabilities differ from the stock model's by {error:.2g}")


@contextmanager
def rounding_noise(model: Any, generator: torch.Generator) -> Iterator[None]:
    def disturb(_: Any, __: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        reduced = output.is_cuda and torch.get_float32_matmul_precision() != "highest"
        step = max(torch.finfo(output.dtype).eps / 2, 2**-11 if reduced else 2**-16)
        if getattr(model, "is_quantized", False):  # such kernels round their inputs too, whatever the dtype
            step = max(step, 2**-8)
        return output + output * (step * torch.randn(output.shape, generator=generator)).to(output)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None and module is not model.get_output_embeddings():
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


def _check_config(model: Any, text: Any) -> None:
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UnsupportedModelError("its adapter adds tokens to the prompt, or looks for tokens in it")
    if getattr(text, "attn_temperature_tuning", False):
        raise UnsupportedModelError("it scales attention by a token's place in the input, not by its position")
    if getattr(text, "alibi", False):
        raise UnsupportedModelError("it adds ALiBi's bias to attention")
    if model.config.is_encoder_decoder:
        raise UnsupportedModelError("it is an encoder-decoder model")
    others = set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES
    if others:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(text, "kv_lora_rank", None):
        raise UnsupportedModelError("it caches a latent, not the keys and values that attention sees")


def _record(model: Any, tokens: Tensor, first_position: int) -> tuple[list[tuple[LayerShape, Tensor]], bool]:
    """Each call of attention with its keys, and whether the logits are the head's output as it is."""
    calls, heads = [], []

    def record(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        if k.shape != v.shape:
            raise UnsupportedModelError("its keys and values differ in size")
        calls.append((LayerShape(len(q), len(k), k.shape[-1], rule.window, rule.softcap, k.dtype, k.device), k))
        return ignore_context(layer, q, k, v, rule)

    routed = RoutedModel(model, 0)
    with using_attention(model, IMPLEMENTATION):
        if model.config.get_text_config()._attn_implementation != IMPLEMENTATION:
            return [], False
        with model.get_output_embeddings().register_forward_hook(lambda _, __, output: heads.append(output.clone())):
            positions = routed.tensor(range(first_position, first_position + len(tokens)))
            logits = routed.logits(tokens.to(routed.device), positions, record)
    return calls, torch.equal(heads[0][0].float().cpu(), logits.float().cpu())


def examine(model: Any, probe: Probe, max_length: int | None) -> Anatomy:
    config = model.config.get_text_config()
    limit = max_length or position_limit(config)
    switches = set()
    for rope in rope_variants(config):
        if rope.get("rope_type") == "longrope":
            switches.add(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):  # beyond this, frequencies depend on earlier and other requests
            limit = min(limit or config.max_position_embeddings, config.max_position_embeddings)
    if len(switches) > 1:
        raise UnsupportedModelError("its layers switch RoPE frequencies at different lengths")

    shift = min(97, (limit or 2**20) - _PROBE_LENGTH)
    (calls, plain_head), (shifted, _) = (_record(model, probe.tokens[0], first) for first in (0, shift))
    if not calls:
        raise UnsupportedModelError("its attention does not go through transformers' AttentionInterface")
    steady = not any(re.search("dynamic|longrope", rope.get("rope_type", "")) for rope in rope_variants(config))
    candidates = candidate_rotations(model)
    layers = [
        replace(shape, rotation=find_rotation(candidates, keys, later, shift) if steady and candidates[1:] else None)
        for (shape, keys), (_, later) in zip(calls, shifted, strict=True)
    ]
    _check_stock_cache(probe.cache, layers, limit)
    layers = [replace(each, window=None) if is_full_attention(each.window, config, limit) else each for each in layers]
    with using_attention(model, probe.attention):
        recurrence = find_recurrence(model, probe.tokens.to(input_device(model)), probe.cache)
    return Anatomy(tuple(layers), probe.logits.shape[-1], limit, next(iter(switches), None), plain_head, recurrence)


def _check_stock_cache(cache: Any, layers: list[LayerShape], limit: int | None) -> None:
    """Finds other state, and windows applied only by a mask, which a short trial cannot show."""
    if not hasattr(cache, "layers") or {type(layer).__name__ for layer in cache.layers} - _CACHE_LAYERS:
        raise UnsupportedModelError("its cache holds something other than keys, values and recurrent states")
    stock = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    if len(stock) != len(layers):
        raise UnsupportedModelError(
            f"it calls attention {len(layers)} times, and caches the keys of {len(stock)} layers"
        )
    for index, (held, seen) in enumerate(zip(stock, layers, strict=True)):
        if (held.keys.shape[1], held.keys.shape[3]) != (seen.kv_heads, seen.head_dim):
            raise UnsupportedModelError(f"layer {index} does not cache the keys that its attention sees")
        window = getattr(held, "sliding_window", None)
        if window != seen.window and not (seen.window is None and limit and window and window >= limit):
            raise UnsupportedModelError(f"layer {index} does not tell its attention about its window of {window}")
