"""Fuses each layer's norms, rotations and activations with torch.compile, where a job is long enough to repay that."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.overrides import overriding
from kv_lm_eval.engine.routing import IMPLEMENTATION, routed_attention
from kv_lm_eval.errors import UsageError

# Tokens times weights. On a large GPU that is two to three minutes of prefill, and compiling takes under one.
_REPAYS_FROM = 3e16
logger = logging.getLogger(__name__)


class Fusion:
    """Whether the layers run compiled is decided once, so that all results of a run are rounded alike."""

    def __init__(self, model: Any, anatomy: Anatomy, wanted: bool | None, on_triton: bool) -> None:
        """With `wanted` None, a GPU on which Triton works fuses if the job is large enough."""
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        weights = [weight for layer in self._layers for weight in layer.parameters()]
        self._weight_count = sum(weight.numel() for weight in weights)
        # Experts and mixers branch on their data, and would compile again and again.
        regular = not anatomy.recurrence and all(weight.dim() < 3 for weight in weights)
        self.suitable = regular and on_triton and all(device.type == "cuda" for device in anatomy.devices)
        self._wanted = wanted
        self.on: bool | None = None  # until it is decided

    @cached_property
    def _compiled(self) -> dict[Any, Callable[..., Any]]:
        """Layers of one class share their compiled code. Attention stays outside it."""
        AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(routed_attention))
        return {layer: torch.compile(layer.forward, dynamic=True) for layer in self._layers}

    @contextmanager
    def applied(self) -> Iterator[None]:
        # By default, compiled code would silently skip a hook that is added later. Once the run has begun, code that
        # fails to compile for a new shape runs as it is, with PyTorch's warning.
        options = {"skip_nnmodule_hook_guards": False, "suppress_errors": bool(self.on)}
        with torch._dynamo.config.patch(options), overriding(self._compiled):
            yield

    def decide(self, tokens: int, check: Callable[[], None]) -> None:
        """For a run of that many tokens. `check` raises unless the model gives the stock model's results."""
        if self.on is not None:
            return
        repays = self.suitable and tokens * self._weight_count >= _REPAYS_FROM
        wanted = repays if self._wanted is None else self._wanted
        self.on = wanted and self._passes(check)

    def _passes(self, check: Callable[[], None]) -> bool:
        try:
            with self.applied():
                check()
        except Exception as error:  # compilers fail in many ways, and the plain model computes the same
            reason = str(error).strip().partition("\n")[0]
            if self._wanted:
                raise UsageError(f"Fusion was asked for, and compiling the model failed: {reason}") from error
            logger.warning("The model runs unfused, since compiling it failed: %s", reason)
            return False
        return True
