"""Loads a config as if the user's overrides stood in its config.json."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from kv_lm_eval.engine.loading.files import adapter_base, home_of, naming_failures
from kv_lm_eval.engine.positions import set_position_limit
from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.source import Source, SourceLike, merged

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# Entries of rope_parameters that hold whatever the scaling is.
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_SCALING_KEYS = (*RopeParameters.__annotations__, "type", "mscale", "mscale_all_dim", "truncate")


def load_config(source: SourceLike) -> Any:
    source = Source.of(source)
    with naming_failures(source.name):
        home = home_of(source, "config.json")
        home = adapter_base(home) or home  # a config beside an adapter may tell of a vocabulary that the base lacks
        config = AutoConfig.from_pretrained(home.name, revision=home.revision, trust_remote_code=home.trust_remote_code)
        return overridden(config, home, revision=home.revision)


def overridden(config: Any, source: Source, **hub_options: Any) -> Any:
    """It is built anew from the file's entries, so that what follows from an entry follows from its override too."""
    if source.config:
        entries, _ = PreTrainedConfig.get_config_dict(source.name, **hub_options)
        entries = _edited(entries, config, source.config)
        try:
            config = type(config).from_dict(entries, name_or_path=source.name)
        except (KeyError, TypeError) as error:
            raise UsageError(f"The config of {source.name} cannot take {source.config}: {error}") from error
    if source.position_limit:
        set_position_limit(config, source.position_limit)
    return config


def _known_keys(config: Any) -> set[str]:
    keys = {*(field.name for field in fields(config)), *vars(config), *config.attribute_map}
    if "rope_parameters" in keys:
        keys |= {*_ROPE_KEYS, "max_sequence_length"}
    return {key for key in keys if not key.startswith("_")}


def _edited(entries: Mapping[str, Any], config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """In a multimodal model, a key of the text model needs no `text_config.` before it."""
    entries, overrides = dict(entries), dict(overrides)
    known = _known_keys(config)
    if text := getattr(config, "text_config", None):
        of_text = _known_keys(text) - {"quantization_config"}
        moved = {key: overrides.pop(key) for key in list(overrides) if key in of_text}
        overrides = merged({"text_config": moved}, overrides)
        known |= of_text
    for key in overrides:
        if key not in known:
            raise unknown_name(f"config key for {config.model_type}", key, sorted(known))

    rope = {key: overrides.pop(key) for key in _ROPE_KEYS if key in overrides}
    if rope:
        entries = {key: value for key, value in entries.items() if key not in _ROPE_KEYS}
        entries["rope_parameters"] = _edited_rope(config.rope_parameters or {}, rope)
    for key, value in overrides.items():
        part = getattr(config, key) if key in config.sub_configs else None
        if part is None or not isinstance(value, Mapping):
            entries = merged(entries, {config.attribute_map.get(key, key): value})
        else:
            entries[key] = _edited(entries.get(key) or part.to_dict(), part, value)
    return entries


def _edited_rope(current: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_scaling` and `rope_theta` are older spellings of parts of `rope_parameters`."""
    changes: dict[str, Any] = {}
    for key, value in overrides.items():
        if key == "rope_theta":
            changes[key] = value
        elif value is None:
            changes["rope_type"] = "default"
        elif isinstance(value, Mapping):
            changes |= value
        else:
            raise UsageError(f"Give {key} as a mapping, or key by key: {key}.rope_type=yarn,{key}.factor=4.")
    if not any(isinstance(value, dict) for value in current.values()):
        return _rescaled(current, changes)
    # Each layer type has a RoPE of its own. Keys that name no type are for the full-attention layers.
    by_type = {kind: changes.pop(kind) for kind in current if kind in changes}
    by_type = merged({"full_attention": changes}, by_type)
    if changes and "full_attention" not in current:
        raise UsageError(f"Name the layers whose RoPE changes, as in rope_parameters.{next(iter(current))}.rope_theta.")
    return {kind: _rescaled(rope or {}, by_type[kind]) if by_type.get(kind) else rope for kind, rope in current.items()}


def _rescaled(rope: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    known = sorted({*rope, *_UNSCALED_KEYS, *_SCALING_KEYS})
    for key in changes:
        if key not in known:
            raise unknown_name("RoPE parameter", key, known)
    old_type = rope.get("rope_type", "default")
    new_type = changes.get("rope_type", changes.get("type", old_type))
    if new_type not in ("default", *ROPE_INIT_FUNCTIONS):
        raise unknown_name("rope_type", new_type, ["default", *ROPE_INIT_FUNCTIONS])
    if new_type == "default" and (unused := changes.keys() - {*_UNSCALED_KEYS, "rope_type", "type"}):
        raise UsageError(f"RoPE's {min(unused)} needs a rope_type, such as yarn or linear.")
    kept = {key: value for key, value in rope.items() if new_type == old_type or key in _UNSCALED_KEYS}
    return {**kept, **changes, "rope_type": new_type}
