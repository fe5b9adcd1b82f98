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

# Tokens times weights. On a large GPU that is two to three minutes of prefill, and compiling takes under one.
_REPAYS_FROM = 3e16
logger = logging.getLogger(__name__)


class Fusion:
    def __init__(self, model: Any, anatomy: Anatomy, wanted: bool | None) -> None:
        """With `wanted` None, a GPU fuses once its work so far is large enough."""
        self._layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self._weights = sum(weight.numel() for layer in self._layers for weight in layer.parameters())
        # Experts and mixers branch on their data, and would compile again and again.
        regular = not anatomy.recurrence and all(each.dim() < 3 for x in self._layers for each in x.parameters())
        on_gpu = all(device.type == "cuda" for device in anatomy.devices)
        self._wanted = wanted if wanted is not None or (regular and on_gpu) else False
        self._work, self._checked = 0, False

    @cached_property
    def _compiled(self) -> dict[Any, Callable[..., Any]]:
        """Layers of one class share their compiled code. Attention stays outside it."""
        AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(routed_attention))
        return {layer: torch.compile(layer.forward, dynamic=True) for layer in self._layers}

    @contextmanager
    def applied(self) -> Iterator[None]:
        # By default, compiled code would silently skip a hook that is added later.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False), overriding(self._compiled):
            yield

    def repays(self, tokens: int, check: Callable[[], None]) -> bool:
        """`check` raises unless the model gives the stock model's results."""
        self._work += tokens * self._weights
        if not (self._wanted or (self._wanted is None and self._work >= _REPAYS_FROM)):
            return False
        if not self._checked:
            try:
                with self.applied():
                    check()
            except Exception as error:  # compilers fail in many ways, and the plain model computes the same
                if self._wanted:
                    raise
                logger.warning("The model runs unfused, since compiling it failed: %s", str(error).partition("\n")[0])
                self._wanted = False
                return False
            self._checked = True
        return True
