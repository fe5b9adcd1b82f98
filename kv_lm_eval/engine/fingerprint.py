"""Tells one model from another by what they hold. Names and paths are no part of an identity."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from kv_lm_eval.engine.loading.files import adapter_base, config_file
from kv_lm_eval.engine.loading.saved_weights import ADAPTER_CONFIG, adapter_settings, saved_weights_hash
from kv_lm_eval.engine.tensors import all_tensors, tensors_hash
from kv_lm_eval.file_hashes import StampedFile, files_hash
from kv_lm_eval.source import Source, SourceLike

_SAMPLE_TEXT = "It's  12345\n\tCaf\u00e9 \u5c71."  # shows special tokens, and rules that the vocabulary does not
_REMOTE_CODE = "transformers_modules"  # the package into which transformers copies a checkpoint's own code
_BOOKKEEPING = ("_name_or_path", "name_or_path", "_commit_hash", "_from_model_config", "transformers_version")
_ADAPTER_SWITCHES = ("scaling", "active_adapters", "merged_adapters", "disable_adapters")


def _text_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _without_bookkeeping(entries: Any) -> Any:
    if not isinstance(entries, Mapping):
        return entries
    return {str(key): _without_bookkeeping(value) for key, value in entries.items() if key not in _BOOKKEEPING}


def _config_hash(config: Any) -> str | None:
    return None if config is None else _text_hash(_without_bookkeeping(config.to_diff_dict()))


def adapters_hash(model: Any) -> str | None:
    """Their configs, and how each layer applies them now: peft can scale an adapter or turn it off in memory."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return None
    layers = [module for module in model.modules() if "_disable_adapters" in vars(module)]
    switches = [[getattr(layer, name, None) for name in _ADAPTER_SWITCHES] for layer in layers]
    return _text_hash([{name: adapter_settings(config.to_dict()) for name, config in configs.items()}, switches])


def _code_hash(model: Any) -> str | None:
    kinds = {type(each) for each in (model.config, *model.modules())}
    files = {inspect.getfile(kind) for kind in kinds if kind.__module__.startswith(_REMOTE_CODE)}
    files |= {imported for file in files for imported in get_relative_import_files(file)}
    return _text_hash(sorted({Path(file).read_text(encoding="utf-8") for file in files})) if files else None


def _loading_options(source: Source) -> dict[str, Any]:
    """A revision only says where the files are."""
    return {name: value for name, value in source.departures.items() if name != "revision"}


def model_identity(model: Any, tokenizer: Any, source: Source | None = None) -> dict[str, Any]:
    """All about a loaded model that decides its results."""
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "weights": saved_weights_hash(model) or tensors_hash(all_tensors(model)),
        "adapters": adapters_hash(model),
        "config": _config_hash(model.config),
        "generation_config": _config_hash(getattr(model, "generation_config", None)),
        "code": _code_hash(model),
        "loaded_with": _loading_options(source) if source else {},
        **tokenizer_identity(tokenizer),
    }


def model_origin(source: Source) -> dict[str, Any]:
    """Where a model came from, for names and provenance."""
    name = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
    return {"name": name, "revision": source.revision}


def tokenizer_identity(tokenizer: Any) -> dict[str, Any]:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"truncation": None, "padding": None}  # each call sets them anew
    else:
        rules = tokenizer.get_vocab()
    ends = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return {
        "tokenizer": _text_hash([rules, ends, tokenizer.encode(_SAMPLE_TEXT)]),
        "chat_template": tokenizer.chat_template and _text_hash(tokenizer.chat_template),
    }


# For a model that is not loaded, or that another library loads


def folder_hash(folder: Path, patterns: Sequence[str] = (), more: str = "") -> str | None:
    """Of its weights, its files that match `patterns`, its adapter's settings and `more`. None if it has no weights."""
    weights = sorted(folder.glob("*.safetensors"))
    if not any(folder.glob("model*.safetensors")):
        weights += sorted(folder.glob("*model*.bin"))
    if not weights:
        return None
    others = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    adapter = folder / ADAPTER_CONFIG
    settings = adapter_settings(json.loads(adapter.read_bytes())) if adapter.is_file() else ""
    return files_hash(map(StampedFile.of, weights + others), settings + more)


def weights_identity(source: Source, *patterns: str) -> str | None:
    """A hub model's commit, or a folder's hash. An adapter's covers its base model."""
    base = adapter_base(source)
    of_base = (weights_identity(base, *patterns) or "") if base else ""
    if Path(source.name).is_dir():
        return folder_hash(Path(source.name), patterns, of_base)
    commit = Path(config_file(source)).parent.name  # the hub's cache has a folder per commit
    return _text_hash([commit, of_base]) if base else commit


def checkpoint_identity(source: SourceLike) -> str | None:
    """Its weights, its config, its own code if that may run, and the options for loading it."""
    source = Source.of(source)
    files = weights_identity(source, "config.json", *(["*.py"] if source.trust_remote_code else []))
    changes = _loading_options(source) | ({"chat_template": source.chat_template} if source.chat_template else {})
    return f"{files}-{_text_hash(changes)}" if files and changes else files


def loaded_checkpoint_identity(model: Any, tokenizer: Any) -> str:
    """What stands for `checkpoint_identity` where the model is given as an object."""
    return _text_hash(model_identity(model, tokenizer))
