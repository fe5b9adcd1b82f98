"""Generation options, resolved as transformers' `generate` resolves them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.validation import NonNegativeInt, PositiveFloat, PositiveInt, Share, convert_fields

# Options of `generate` that change the text and that the engine lacks, each with the value that turns it off.
_ABSENT = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(
        "bad_words_ids begin_suppress_tokens constraints dola_layers exponential_decay_length_penalty force_words_ids "  # noqa: SIM905
        "forced_bos_token_id forced_eos_token_id max_time sequence_bias suppress_tokens watermarking_config".split()
    ),
}
_ABSENT_WHEN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_FROM_MODEL = ("eos_token_id", "min_length", "min_new_tokens", "repetition_penalty", "stop_strings")
_SAMPLING = ("temperature", "top_k", "top_p")


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: PositiveInt = 256
    stop_strings: tuple[str, ...] = ()
    eos_token_id: tuple[NonNegativeInt, ...] = ()
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0  # prompt included; min_new_tokens takes precedence
    repetition_penalty: PositiveFloat = 1.0
    do_sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 50
    top_p: Share = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        convert_fields(self)

    @classmethod
    def resolve(cls, model: Any, tokenizer: Any, given: Mapping[str, Any]) -> "Options":
        """The caller's options over the model's. Only the caller can turn sampling on."""
        generation_config = getattr(model, "generation_config", None)
        if getattr(generation_config, "eos_token_id", None) is None and tokenizer is not None:
            given = {"eos_token_id": tokenizer.eos_token_id, **given}
        names = [field.name for field in fields(cls)]
        for name in given.keys() - {*names, *_ABSENT, *_ABSENT_WHEN_SAMPLING}:
            raise unknown_name("generation option", name, names)
        sampling = cls(do_sample=given.get("do_sample") or False).do_sample
        absent = {**_ABSENT, **(_ABSENT_WHEN_SAMPLING if sampling else {})}
        chosen: dict[str, Any] = {
            name: getattr(generation_config, name, None) for name in (*_FROM_MODEL, *_SAMPLING, *absent)
        }
        chosen.update(given)
        for name, off in absent.items():
            if chosen[name] not in (None, off, []):
                origin = "" if name in given else f" It comes from the model's generation config; pass {name}={off}."
                raise UsageError(f"{name}={chosen[name]!r} is not supported. Supported: {', '.join(names)}.{origin}")
        if "top_k" in given and given["top_k"] is None:  # as in `generate`, this turns the default off
            chosen["top_k"] = 0
        unused = () if sampling else _SAMPLING
        return cls(
            **{
                name: chosen[name]
                for name in names
                if name in chosen and chosen[name] is not None and name not in unused
            }
        )
