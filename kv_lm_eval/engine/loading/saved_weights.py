"""The files that a model was loaded from. Their hash stands for its weights in any dtype, on any device."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from kv_lm_eval.engine.loading.files import optional_file
from kv_lm_eval.engine.tensors import quick_checksum
from kv_lm_eval.file_hashes import StampedFile, files_hash

# Each in the order in which transformers and peft prefer them.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_BESIDE_THE_POINT = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")


def adapter_settings(config: Mapping[str, Any]) -> str:
    """An adapter's config as text, without the place of its base model. peft saves its sets in any order."""
    settings = {key: value for key, value in config.items() if key not in _BESIDE_THE_POINT}
    for key, value in settings.items():
        if isinstance(value, set) or (key.endswith("_modules") and isinstance(value, list)):
            settings[key] = sorted(value)
    return json.dumps(settings, sort_keys=True, default=str)


@dataclass(frozen=True)
class Place:
    """A hub id or a folder, with `from_pretrained`'s options for finding its files. Nothing is downloaded."""

    name: str
    options: Mapping[str, Any]

    def file(self, *names: str) -> str | None:
        """The first of them that it has."""
        options = {**self.options, "local_files_only": True, "force_download": False}
        return next(filter(None, (optional_file(self.name, name, **options) for name in names)), None)

    def json(self, name: str) -> dict[str, Any]:
        file = self.file(name)
        return json.loads(Path(file).read_bytes()) if file else {}

    def model_files(self) -> list[str | None]:
        named = self.json("config.json").get("transformers_weights")
        file = self.file(named) if named else self.file(*_MODEL_FILES)
        if not (file and file.endswith(".index.json")):
            return [file]
        shards = json.loads(Path(file).read_bytes())["weight_map"].values()
        return [self.file(shard) for shard in sorted(set(shards))]


@dataclass(frozen=True)
class SavedWeights:
    files: tuple[StampedFile, ...]
    adapter_settings: str

    @classmethod
    def find(cls, model: Place, adapter: Place | None) -> "SavedWeights | None":
        """None unless all the files are there."""
        adapters = [adapter] if adapter else []
        if model.file(ADAPTER_CONFIG):  # transformers applies it unasked
            if not Path(model.name).is_dir():
                return None
            adapters.insert(0, model)
        files = [*model.model_files(), *(each.file(*_ADAPTER_FILES) for each in adapters)]
        if None in files:
            return None
        settings = "".join(adapter_settings(each.json(ADAPTER_CONFIG)) for each in adapters)
        return cls(tuple(StampedFile.of(str(file)) for file in files), settings)


_LOADED: WeakKeyDictionary[Any, tuple[SavedWeights, str]] = WeakKeyDictionary()  # by model, with its checksum then


class Loading:
    """Made before a model's weights are read, so that files which a trainer replaces meanwhile are noticed."""

    def __init__(self, model: Place, adapter: Place | None) -> None:
        self._places = model, adapter
        self._before = SavedWeights.find(*self._places)  # None if they are still to be downloaded

    def finish(self, model: Any) -> None:
        saved = SavedWeights.find(*self._places)
        if saved and self._before in (None, saved):
            _LOADED[model] = saved, quick_checksum(model)


def saved_weights_hash(model: Any) -> str | None:
    """None for a model that was loaded elsewhere or edited since, or whose files are no longer what was loaded."""
    if model not in _LOADED:
        return None
    saved, checksum = _LOADED[model]
    if quick_checksum(model) != checksum:
        return None
    try:
        return files_hash(saved.files, saved.adapter_settings)
    except OSError:
        return None
