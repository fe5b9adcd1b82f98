"""Tells one model from another, whatever their names."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from kv_lm_eval.engine.loading import config_file
from kv_lm_eval.methods import ModelFacts

_SAMPLE_TEXT = "It's  12345\n\tCaf\u00e9 \u5c71."  # shows special tokens, and rules that the vocabulary does not
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The same wherever they are held. Those that accelerate has offloaded are fetched, one at a time."""
    tied = tuple(getattr(model, "all_tied_weights_keys", ()))
    for name, weight in model.named_parameters():
        if not weight.is_meta:
            yield name, weight.detach()
        elif not name.endswith(tied):  # offloading parts tied weights
            from accelerate.utils import align_module_device

            with align_module_device(model.get_submodule(name.rpartition(".")[0])):
                fetched = model.get_parameter(name).detach()
            yield name, fetched


def _weights_fingerprint(model: Any) -> str:
    """A hash of each matrix's row and column sums, taken over the numbers' bits, so that one changed weight shows."""
    digest = hashlib.sha256()
    for name, weight in _weights(model):
        digest.update(f"{name}{tuple(weight.shape)}{weight.dtype}".encode())
        bits = torch.atleast_2d(weight).flatten(0, -2).view(_BITS[weight.element_size()])
        for axis in (0, 1):
            digest.update(bits.sum(axis, dtype=bits.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _text_fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def model_identity(model: Any, tokenizer: Any) -> dict[str, Any]:
    """All about a model that decides its results."""
    name = model.name_or_path
    config = {key: value for key, value in model.config.to_diff_dict().items() if key != "transformers_version"}
    return {
        "name": str(Path(name).resolve()) if name and Path(name).is_dir() else name,
        "revision": getattr(model.config, "_commit_hash", None),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "weights": _weights_fingerprint(model),
        "config": _text_fingerprint(config),
        **tokenizer_identity(tokenizer),
    }


def tokenizer_identity(tokenizer: Any) -> dict[str, Any]:
    return {
        "tokenizer": _text_fingerprint([tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT)]),
        "chat_template": tokenizer.chat_template and _text_fingerprint(tokenizer.chat_template),
    }


def checkpoint_identity(name: str) -> str | None:
    """Without loading any weights: a hub model's revision, or a hash of a folder's. None if it holds no weights."""
    if not Path(name).is_dir():
        return Path(config_file(name)).parent.name  # the hub's cache has a folder per commit
    digest, paths = hashlib.sha256(), sorted(Path(name).glob("*.safetensors"))
    for path in [*paths, *Path(name).glob("config.json")]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16] if paths else None


def model_facts(model: Any) -> ModelFacts:
    matrices = islice((weight for _, weight in _weights(model) if weight.dim() == 2), 64)
    sampled = [weight.flatten()[:: weight.numel() // 8 | 1][:8].float().cpu() for weight in matrices]
    return ModelFacts(model.name_or_path, tuple(torch.cat(sampled).tolist()))
