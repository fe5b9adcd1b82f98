"""AttnLRP (Achtibat et al., 2024): gradient times input, under backward rules that leave the forward pass as it is."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from kv_lm_eval.engine.api import Engine
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.gradients import attend_by_age, frozen
from kv_lm_eval.engine.kernels import AttentionRule
from kv_lm_eval.engine.limits import pass_tokens
from kv_lm_eval.engine.routing import RoutedModel
from kv_lm_eval.errors import UnsupportedModelError

_ACTIVATIONS = tuple(each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values())
_LINEAR = nn.Linear, Conv1D


def _with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach()).to(value.dtype)


def _damped(x: Tensor, divisor: int) -> Tensor:
    return _with_gradient_of(x, x / divisor)


def _activation_rule(_: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    x = inputs[0].float()
    return _with_gradient_of(output, x * (output.float() / (x + 1e-10)).detach())


def _norm_rule(norm: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x = inputs[0].float()
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0
    if isinstance(norm, nn.LayerNorm):
        x, gain = x - x.mean(-1, keepdim=True), 1 if norm.weight is None else norm.weight
    else:  # some store their gain less one
        gain = norm.forward(x.new_ones(x.shape[-1])) * (1 + epsilon) ** 0.5
    return _with_gradient_of(output, x * gain * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt().detach())


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


def _is_gated(module: nn.Module) -> bool:
    return hasattr(module, "down_proj") and (hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj"))


def check_rules(engine: Engine) -> None:
    """Refuses a model with a part that no rule covers."""
    model, perceptrons = engine.model, 0
    for module in model.get_decoder().modules():
        if isinstance(module, nn.LayerNorm) and any(weight.is_meta for weight in module.parameters()):
            raise UnsupportedModelError("lrp-qa needs the weights of LayerNorms on a device, and some are offloaded.")
        parts = list(module.children())
        linears = [part for part in parts if isinstance(part, _LINEAR)]
        known = _is_norm(module) or isinstance(module, (*_LINEAR, nn.Embedding))
        covered = known or not (list(module.parameters(recurse=False)) or "Norm" in type(module).__name__)
        if any(isinstance(part, _ACTIVATIONS) for part in parts):
            perceptrons += 1
            covered &= _is_gated(module) or (len(linears) == 2 and len({x.weight.numel() for x in linears}) == 1)
        elif hasattr(module, "layer_idx") and hasattr(module, "scaling"):  # a further projection may be a gate
            covered &= len(linears) <= 4
        if not covered:
            raise UnsupportedModelError(f"lrp-qa has no backward rule for {type(module).__name__}.")
    if perceptrons != len(engine.anatomy.layers):
        raise UnsupportedModelError(f"lrp-qa needs one MLP in each layer, which {type(model).__name__} lacks.")


@contextmanager
def backward_rules(model: nn.Module) -> Iterator[None]:
    with ExitStack() as hooks:
        module: Any
        for module in model.modules():
            if _is_norm(module):
                hooks.enter_context(module.register_forward_hook(_norm_rule))
            elif isinstance(module, _ACTIVATIONS):
                hooks.enter_context(module.register_forward_hook(_activation_rule))
            elif _is_gated(module):
                hooks.enter_context(module.down_proj.register_forward_pre_hook(lambda _, x: _damped(x[0], 2)))
        yield


def relevances(engine: Engine, texts: Sequence[Sequence[int]], target: int) -> Iterator[np.ndarray]:
    """Each token's share in the logit of `target` after its text."""
    # A backward pass holds every layer's activations.
    for together in chunked(texts, (len, pass_tokens(engine.anatomy.layers[0].device) // 4)):
        yield from _explain(engine, together, target)


def _explain(engine: Engine, texts: list[Sequence[int]], target: int) -> list[np.ndarray]:
    model, sizes, embeddings = engine.model, list(map(len, texts)), list[Tensor]()
    routed = RoutedModel(model, len(engine.anatomy.layers))

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        outputs = []
        damped = (_damped(x, divisor)[None].split(sizes, 2) for x, divisor in ((q, 4), (k, 4), (v, 2)))
        for queries, keys, values in zip(*damped, strict=True):
            places = torch.arange(queries.shape[2], dtype=torch.int32, device=q.device)
            outputs.append(attend_by_age(queries, keys, values, (places[:, None] - places)[None, None], rule)[0])
        return torch.cat(outputs, 1).transpose(0, 1)

    watch = model.get_input_embeddings().register_forward_hook(lambda _, __, x: embeddings.append(x.requires_grad_()))
    with watch, frozen(model), backward_rules(model), torch.enable_grad():
        positions = torch.cat([torch.arange(size) for size in sizes]).to(routed.device)
        hidden = routed.hidden(routed.tensor(list(chain.from_iterable(texts))), positions, attend)
        # A final scale or cap would multiply all of a text's shares alike.
        logits = model.get_output_embeddings()(hidden[[end - 1 for end in accumulate(sizes)]])
        [slopes] = torch.autograd.grad(logits[:, target].sum(), embeddings)
    shares = (embeddings[0].detach().float() * slopes.float()).sum(-1).flatten().cpu()
    return [each.numpy() for each in shares.split(sizes)]
