"""Tensors that a method learns for one model, stored as safetensors."""

import hashlib
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

from safetensors import SafetensorError, safe_open

from kv_lm_eval.errors import UsageError
from kv_lm_eval.home import home
from kv_lm_eval.methods.base import Method
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.lazy import Tensor, torch

FORMAT = 2  # 1 knows its model by the signature alone
_DTYPES = ("float32", "bfloat16", "float16")


def _near(signature: Sequence[float], model: ModelFacts) -> bool:
    """Another dtype's rounding is allowed for."""
    same_shape = len(signature) == len(model.signature)
    return same_shape and math.dist(signature, model.signature) <= 0.005 * math.hypot(*signature)


def _made_for(facts: Mapping[str, Any], model: ModelFacts) -> bool:
    if facts["format"] == 1:
        return _near(facts["signature"], model)
    if model.saved_hash and model.saved_hash == facts["weights"]["saved"]:
        return True
    # An object has no files, and other files may hold the same numbers. The signature spares most models the hash.
    dtype = model.dtype if model.dtype in _DTYPES else "float32"
    return _near(facts["signature"], model) and model.values_hash(dtype) == facts["weights"][dtype]


def _read_facts(method: str, path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[method])
    except (SafetensorError, KeyError):
        raise UsageError(f"{path} is not a checkpoint of {method}.") from None
    if facts["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {facts['format']}, and this release reads up to {FORMAT}. Upgrade kv-lm-eval."
        )
    return facts


def training_state(checkpoint: Path) -> Path:
    """Where an unfinished training goes on from."""
    return checkpoint.with_name(f"{checkpoint.name}.state")


def default_checkpoint(method: str, model: ModelFacts) -> Path:
    """The model's checkpoint in the home folder, or else the place for a new one, which is named after its weights."""
    folder = home() / method
    if model.saved_hash and (own := folder / f"{model.saved_hash}.safetensors").exists():
        return own
    # Format 1 is named after its model, and its check is too coarse to go without that name.
    name = re.sub(r"[^\w.-]+", "--", Path(model.name).resolve().name if Path(model.name).is_dir() else model.name)
    named = folder / f"{name}.safetensors"
    others = [path for path in sorted(folder.glob("*.safetensors")) if path != named]
    for path in [*others, named]:
        file = path if path.exists() else training_state(path)
        with suppress(UsageError, FileNotFoundError):
            facts = _read_facts(method, file)
            if (facts["format"] > 1 or path == named) and _made_for(facts, model):
                return path
    return folder / f"{model.saved_hash or model.values_hash('float32')}.safetensors"


def checkpoint_bytes(method: str, model: ModelFacts, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> bytes:
    from safetensors.torch import save

    weights = {"saved": model.saved_hash} | {dtype: model.values_hash(dtype) for dtype in _DTYPES}
    described = {"format": FORMAT, "model": model.name, "weights": weights, "signature": model.signature, **facts}
    return save(
        {name: each.detach().cpu().contiguous() for name, each in tensors.items()}, {method: json.dumps(described)}
    )


def read_checkpoint(
    method: str, path: Path, model: ModelFacts | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors.torch import load_file

    facts = _read_facts(method, path)
    if model and not _made_for(facts, model):
        raise UsageError(f"{path} was made for {facts['model']}, with other weights than {model.name} has now.")
    return load_file(path), facts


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
        path = Path(self.checkpoint).expanduser() if self.checkpoint else default_checkpoint(self.name, model)
        if not path.is_file():
            raise UsageError(
                f"{self.name} has no checkpoint at {path}. Make one with `kv-eval {self.command} --model "
                f"{shlex.quote(model.name)}`, or give another as checkpoint=."
            )
        return replace(self, checkpoint=str(path), weights=_digest(read_checkpoint(self.name, path, model)[0]))

    def tensors(self, device: "torch.device") -> dict[str, Tensor]:
        return _on_device(self.name, self.checkpoint, self.weights, device)
