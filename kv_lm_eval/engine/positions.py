"""How many positions a model has, by its config."""

from typing import Any

from kv_lm_eval.errors import UsageError

# A config with linear scaling may state the length before it (LongChat: 4,096) or after (DeepSeek Coder: 16,384), and
# does not say which. Only models that were pre-trained on short texts state the one before.
_LONGEST_BEFORE_LINEAR_SCALING = 8192


def rope_variants(config: Any) -> list[dict[str, Any]]:
    """A text config's RoPE parameters: one set, or one for each layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def position_limit(config: Any) -> int | None:
    """The user's, or else the model's own."""
    return getattr(config.get_text_config(), "position_limit", None) or _own_limit(config)


def set_position_limit(config: Any, limit: int) -> None:
    text, own = config.get_text_config(), _own_limit(config)
    if own and limit > own and not getattr(text, "rope_parameters", None):
        raise UsageError(f"The model has {own} positions and no RoPE, so its position limit cannot be {limit}.")
    text.position_limit = limit


def is_full_attention(window: int | None, config: Any, max_length: int | None = None) -> bool:
    """Whether a window spans all positions. A limit below the model's own does not change what its layers are."""
    if window is None:
        return True
    own = _own_limit(config)
    return own is not None and window >= max(own, max_length or position_limit(config) or 0)


def _own_limit(config: Any) -> int | None:
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    if stated is None:
        return None
    return max(stated, *(_scaled_length(text, rope, stated) for rope in rope_variants(text)))


def _scaled_length(text: Any, rope: dict[str, Any], stated: int) -> int:
    """Other kinds of scaling, such as Llama 3's and LongRoPE, are counted in the stated length."""
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    if kind not in ("yarn", "linear"):
        return stated
    if (getattr(text, "max_sequence_length", None) or 0) > stated:
        return text.max_sequence_length
    if before := rope.get("original_max_position_embeddings"):
        return int(before * factor)
    by_layer_type = rope is not text.rope_parameters  # as in Gemma 3, which counts its factor
    return stated if by_layer_type or stated > _LONGEST_BEFORE_LINEAR_SCALING else int(stated * factor)
