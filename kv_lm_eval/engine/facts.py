"""The facts by which a method's checkpoint knows its model."""

from functools import cached_property
from itertools import islice
from typing import Any

import torch

from kv_lm_eval.engine.fingerprint import adapters_hash
from kv_lm_eval.engine.loading.saved_weights import saved_weights_hash
from kv_lm_eval.engine.tensors import parameters, saved_tensors, tensors_hash
from kv_lm_eval.methods import ModelFacts


class LoadedFacts(ModelFacts):
    def __init__(self, model: Any) -> None:
        self.name, self.dtype = model.name_or_path, str(model.dtype).removeprefix("torch.")
        self._model = model
        self._values_hashes: dict[str, str] = {}

    @cached_property
    def signature(self) -> tuple[float, ...]:
        matrices = islice((weight for _, weight in parameters(self._model) if weight.dim() == 2), 64)
        sampled = [weight.flatten()[:: weight.numel() // 8 | 1][:8].float().cpu() for weight in matrices]
        return tuple(torch.cat(sampled).tolist())

    @cached_property
    def saved_hash(self) -> str | None:
        return saved_weights_hash(self._model)

    def values_hash(self, dtype: str) -> str:
        if dtype not in self._values_hashes:
            adapters = adapters_hash(self._model) or ""
            self._values_hashes[dtype] = tensors_hash(saved_tensors(self._model), adapters, getattr(torch, dtype))
        return self._values_hashes[dtype]
