"""Generation options, resolved as transformers' `generate` resolves them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any

from kv_lm_eval.chat import reply_ends
from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.validation import Bound, NonNegativeInt, PositiveFloat, PositiveInt, Share, convert_fields, converted

TokenIds = tuple[NonNegativeInt, ...]
TokenSequence = Annotated[TokenIds, Bound(bool, "at least one token id")]
Mass = Annotated[float, Bound(lambda share: 0 < share <= 1, "above 0 and at most 1")]
Cutoff = Annotated[float, Bound(lambda share: 0 <= share < 1, "from 0 to below 1")]

# Options of `generate` that change the text and that the engine lacks, each with the value that turns it off.
_ABSENT = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "max_time": None,
    "watermarking_config": None,
}
# Options of `generate` that leave the text as it is, or that only beam search reads.
_HARMLESS = (
    *("use_cache", "cache_implementation", "low_memory", "disable_compile", "compile_config", "prefill_chunk_size"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("early_stopping", "length_penalty", "diversity_penalty"),
)
_NEVER_FROM_MODEL = ("max_new_tokens", "eos_token_id", "stop_token_ids", "stop_in_reasoning", "do_sample", "seed")
_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: PositiveInt = 256
    eos_token_id: TokenIds = ()  # end a reply anywhere
    stop_strings: tuple[str, ...] = ()  # end it outside its reasoning
    stop_token_ids: TokenIds = ()  # the same
    stop_in_reasoning: bool = False  # those two end it anywhere
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0  # prompt included; min_new_tokens takes precedence
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    sequence_bias: tuple[object, ...] = ()  # (tokens, bias) pairs
    bad_words_ids: tuple[TokenSequence, ...] = ()
    suppress_tokens: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
    forced_eos_token_id: TokenIds = ()
    exponential_decay_length_penalty: tuple[float, ...] = ()  # (start, factor)
    do_sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 50
    top_p: Share = 1.0
    top_h: Mass | None = None
    min_p: Share = 0.0
    typical_p: Mass = 1.0
    epsilon_cutoff: Cutoff = 0.0
    eta_cutoff: Cutoff = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "sequence_bias", _bias_pairs(self.sequence_bias))
        convert_fields(self)
        if len(self.exponential_decay_length_penalty) not in (0, 2):
            raise UsageError("exponential_decay_length_penalty should be a pair: the start, and the factor.")

    @classmethod
    def resolve(cls, model: Any, tokenizer: Any, given: Mapping[str, Any]) -> "Options":
        """The caller's options over the model's. Only the caller can turn sampling on."""
        generation_config = getattr(model, "generation_config", None)
        names = [field.name for field in fields(cls)]
        for name in given.keys() - {*names, *_ABSENT, *_HARMLESS}:
            raise unknown_name("generation option", name, names)
        inherited = [name for name in (*names, *_ABSENT) if name not in _NEVER_FROM_MODEL]
        chosen: dict[str, Any] = {name: getattr(generation_config, name, None) for name in inherited}
        chosen.update(given)
        for name, off in _ABSENT.items():
            if chosen[name] not in (None, off, []):
                origin = "" if name in given else f" It comes from the model's generation config; pass {name}={off}."
                raise UsageError(f"{name}={chosen[name]!r} is not supported. Supported: {', '.join(names)}.{origin}")

        if "eos_token_id" not in given:
            chosen["eos_token_id"] = reply_ends(generation_config, tokenizer)
        if "top_k" in given and given["top_k"] is None:  # as in `generate`, this turns the default off
            chosen["top_k"] = 0
        sampling = converted("do_sample", given.get("do_sample") or False, bool)
        if not sampling or converted("temperature", chosen["temperature"], float | None) == 0:
            chosen |= dict.fromkeys(("do_sample", *_SAMPLING))
        return cls(**{name: chosen[name] for name in names if chosen.get(name) is not None})

    def describe(self) -> dict[str, Any]:
        """For result keys and provenance."""
        return asdict(self)


def _bias_pairs(biases: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    """From either of transformers' forms: {tokens: bias}, or [[tokens, bias], ...]."""
    listed = list(biases.items()) if isinstance(biases, Mapping) else biases
    if not isinstance(listed, list | tuple) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in listed):
        raise UsageError(f"Invalid sequence_bias={biases!r}: it should be a list of [token ids, bias] pairs.")
    pairs = []
    for tokens, bias in listed:
        number = bias if bias == -float("inf") else converted("sequence_bias", bias, float)
        pairs.append((converted("sequence_bias", tokens, TokenSequence), number))
    return tuple(pairs)
