"""Tensors that a method learns for one model, stored as safetensors."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

from safetensors import SafetensorError, safe_open

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Method
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.lazy import Tensor, torch

FORMAT = 1


def default_checkpoint(method: str, model: str) -> Path:
    home = Path(os.environ.get("KV_EVAL_HOME") or Path.home() / ".cache" / "kv-lm-eval")
    name = Path(model).resolve().name if Path(model).is_dir() else model
    return home / method / (re.sub(r"[^\w.-]+", "--", name) + ".safetensors")


def checkpoint_bytes(method: str, model: ModelFacts, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> bytes:
    from safetensors.torch import save

    described = {"format": FORMAT, "model": model.name, "signature": model.signature, **facts}
    return save(
        {name: each.detach().cpu().contiguous() for name, each in tensors.items()}, {method: json.dumps(described)}
    )


def read_checkpoint(
    method: str, path: Path, model: ModelFacts | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[method])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError):
        raise UsageError(f"{path} is not a checkpoint of {method}.") from None
    if facts["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {facts['format']}, and this release reads up to {FORMAT}. Upgrade kv-lm-eval."
        )
    if model and not model.matches(facts["signature"]):
        raise UsageError(f"{path} was made for {facts['model']}, whose weights are not those of {model.name}.")
    return tensors, facts


def _digest(tensors: Mapping[str, Tensor]) -> str:
    return hashlib.sha256(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))).hexdigest()[:12]


@lru_cache(maxsize=32)
def _on_device(method: str, path: str, digest: str, device: "torch.device") -> dict[str, Tensor]:
    tensors, _ = read_checkpoint(method, Path(path))
    if _digest(tensors) != digest:
        raise UsageError(f"{path} changed during the run.")
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@dataclass(frozen=True, kw_only=True)
class Learned(Method):
    command: ClassVar[str]  # that makes its checkpoint

    checkpoint: str | None = field(default=None, repr=False)  # results go by its contents, not by its place
    weights: str | None = None  # the checkpoint's hash, filled in for the model

    def for_model(self, model: ModelFacts) -> Self:
        path = Path(self.checkpoint).expanduser() if self.checkpoint else default_checkpoint(self.name, model.name)
        if not path.is_file():
            raise UsageError(
                f"{self.name} has no checkpoint at {path}. Make one with `kv-eval {self.command} --model "
                f"{shlex.quote(model.name)}`, or give another as checkpoint=."
            )
        return replace(self, checkpoint=str(path), weights=_digest(read_checkpoint(self.name, path, model)[0]))

    def tensors(self, device: "torch.device") -> dict[str, Tensor]:
        return _on_device(self.name, self.checkpoint, self.weights, device)
