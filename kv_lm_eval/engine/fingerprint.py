"""Tells one model from another, whatever their names."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from kv_lm_eval.engine.loading.files import config_file
from kv_lm_eval.engine.positions import is_full_attention
from kv_lm_eval.methods import ModelFacts
from kv_lm_eval.source import Source, SourceLike

_SAMPLE_TEXT = "It's  12345\n\tCaf\u00e9 \u5c71."  # shows special tokens, and rules that the vocabulary does not
_REMOTE_CODE = "transformers_modules"  # the package into which transformers copies a checkpoint's own code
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


def _particulars(model: Any, source: Source | None) -> dict[str, Any]:
    """Parts of an identity that most models lack."""
    found: dict[str, Any] = {}
    if source and source.departures:
        found["loaded_with"] = source.departures
    own_classes = {type(module) for module in model.modules() if type(module).__module__.startswith(_REMOTE_CODE)}
    if own_classes:
        files = {Path(inspect.getfile(kind)) for kind in own_classes}
        found["code"] = _text_fingerprint(sorted(file.read_text(encoding="utf-8") for file in files))
    text = model.config.get_text_config()
    mixed = {"full_attention", "sliding_attention"} <= set(getattr(text, "layer_types", None) or ())
    if mixed and (window := vars(text).get("sliding_window")) and is_full_attention(window, text):
        found["windows"] = "full"  # so its sliding layers are compressed too
    return found


def model_identity(model: Any, tokenizer: Any, source: Source | None = None) -> dict[str, Any]:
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
        **_particulars(model, source),
    }


def tokenizer_identity(tokenizer: Any) -> dict[str, Any]:
    return {
        "tokenizer": _text_fingerprint([tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT)]),
        "chat_template": tokenizer.chat_template and _text_fingerprint(tokenizer.chat_template),
    }


def checkpoint_identity(source: SourceLike) -> str | None:
    """Without loading any weights: a hub model's revision, or a hash of a folder's. None if it holds no weights."""
    source = Source.of(source)
    files = _files_identity(source)
    changes = source.departures | ({"chat_template": source.chat_template} if source.chat_template else {})
    changes.pop("revision", None)  # `files` tells it
    return f"{files}-{_text_fingerprint(changes)}" if files and changes else files


def _files_identity(source: Source) -> str | None:
    folder = Path(source.name)
    if not folder.is_dir():
        return Path(config_file(source)).parent.name  # the hub's cache has a folder per commit
    digest, paths = hashlib.sha256(), sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin"))
    for path in [*paths, *folder.glob("config.json")]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16] if paths else None


def model_facts(model: Any) -> ModelFacts:
    matrices = islice((weight for _, weight in _weights(model) if weight.dim() == 2), 64)
    sampled = [weight.flatten()[:: weight.numel() // 8 | 1][:8].float().cpu() for weight in matrices]
    return ModelFacts(model.name_or_path, tuple(torch.cat(sampled).tolist()))
