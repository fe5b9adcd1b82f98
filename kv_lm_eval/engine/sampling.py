"""Chooses each row's next token, on the device. Unless an option needs it to, a step does not wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from kv_lm_eval.engine.logprobs import first_choice
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.randomness import row_seed
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.errors import UsageError


def _draws(request: Encoded, options: Options) -> np.ndarray:
    """A uniform number per step, from the seed, prompt and repeat alone: the same in any batch, under any setting."""
    generator = np.random.default_rng(row_seed(options.seed, request.prefilled + request.fed, request.repeat))
    return generator.random(options.max_new_tokens, dtype=np.float32)


def _check_tokens(options: Options, vocabulary: int) -> None:
    biases: Any = options.sequence_bias
    named = {
        "sequence_bias": [token for tokens, _ in biases for token in tokens],
        "bad_words_ids": [token for tokens in options.bad_words_ids for token in tokens],
        "forced_eos_token_id": list(options.forced_eos_token_id),
    }
    for name, tokens in named.items():
        if max(tokens, default=0) >= vocabulary:
            raise UsageError(f"{name} has a token id outside the model's vocabulary of {vocabulary}.")


def _bans(options: Options, eos: list[int]) -> list[Any]:
    """Processors that rule out tokens by those before them. As in `generate`, EOS is never a bad word."""
    processors = []
    if options.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size))
    bad_words = [list(word) for word in options.bad_words_ids if len(word) > 1 or word[0] not in eos]
    if bad_words:
        processors.append(transformers.NoBadWordsLogitsProcessor(bad_words))
    return processors


def _endings(options: Options, eos: list[int], width: int, device: torch.device) -> list[Any]:
    """Processors that bring a reply to its end. Prompts take `width` columns of the history."""
    processors = []
    if options.forced_eos_token_id:
        last, forced = width + options.max_new_tokens, list(options.forced_eos_token_id)
        processors.append(transformers.ForcedEOSTokenLogitsProcessor(last, forced, device=device))
    if options.exponential_decay_length_penalty and eos:
        processors.append(
            transformers.ExponentialDecayLengthPenalty(options.exponential_decay_length_penalty, eos, width)
        )
    return processors


def _warpers(options: Options, device: torch.device) -> list[Any]:
    """In `generate`'s order."""
    warpers = [transformers.TemperatureLogitsWarper(options.temperature)]
    if options.top_h is not None:
        warpers.append(transformers.TopHLogitsWarper(options.top_h))
    if options.top_k:
        warpers.append(transformers.TopKLogitsWarper(options.top_k))
    if options.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(options.top_p))
    if options.min_p:
        warpers.append(transformers.MinPLogitsWarper(options.min_p))
    if options.typical_p < 1:
        warpers.append(transformers.TypicalLogitsWarper(options.typical_p))
    if options.epsilon_cutoff:
        warpers.append(transformers.EpsilonLogitsWarper(options.epsilon_cutoff))
    if options.eta_cutoff:
        warpers.append(transformers.EtaLogitsWarper(options.eta_cutoff, device=device))
    return warpers


class Sampler:
    def __init__(self, requests: Sequence[Encoded], options: Options, vocabulary: int, device: torch.device) -> None:
        def on_device(tokens: Sequence[int]) -> Tensor:
            return torch.tensor([token for token in tokens if token < vocabulary], dtype=torch.long, device=device)

        _check_tokens(options, vocabulary)
        self.options = options
        self.ends = on_device(options.eos_token_id + options.stop_token_ids)
        self.suppressed = on_device(options.suppress_tokens)
        self.suppressed_first = on_device(options.suppress_tokens + options.begin_suppress_tokens)

        eos = [token for token in options.eos_token_id if token < vocabulary]
        self.width = max(map(len, requests))
        biases: Any = options.sequence_bias
        self.biases = [transformers.SequenceBiasLogitsProcessor(dict(biases))] if biases else []
        self.bans = _bans(options, eos)
        self.endings = _endings(options, eos, self.width, device)
        self.warpers = _warpers(options, device) if options.do_sample else []

        minimum = options.min_new_tokens
        minimums = [options.min_length - len(request) if minimum is None else minimum for request in requests]
        self.longest_minimum = max(minimums)
        self.rows = {"minimum": torch.tensor(minimums, device=device)}  # per-row state
        if options.repetition_penalty != 1:
            self.rows["seen"] = torch.zeros(len(requests), vocabulary, dtype=torch.bool, device=device)
            for seen, request in zip(self.rows["seen"], requests, strict=True):
                seen[list({*request.prefilled, *request.fed})] = True
        if self.biases or self.bans or self.endings:
            # Prompts are padded on the left, with an id that no option can name.
            history = torch.full((len(requests), self.width + options.max_new_tokens), vocabulary)
            for row, request in zip(history, requests, strict=True):
                row[self.width - len(request) : self.width] = torch.tensor(request.prefilled + request.fed)
            self.rows["history"] = history.to(device)
        if options.do_sample:
            self.rows["draws"] = torch.from_numpy(np.stack([_draws(each, options) for each in requests])).to(device)

    def keep(self, rows: list[int]) -> None:
        self.rows = {name: state[rows] for name, state in self.rows.items()}

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """`logits` is (rows, vocabulary) in float32, and may be changed."""
        logits = self._processed(logits, step)
        tokens = self._draw(logits, step) if self.options.do_sample else first_choice(logits)
        if "seen" in self.rows:
            self.rows["seen"].scatter_(1, tokens[:, None], True)
        if "history" in self.rows:
            self.rows["history"][:, self.width + step] = tokens
        return tokens

    def _processed(self, logits: Tensor, step: int) -> Tensor:
        """In `generate`'s order. Its own penalty, minimum and suppression assume prompts of one length, or wait."""
        history = self.rows["history"][:, : self.width + step] if "history" in self.rows else None
        for processor in self.biases:
            logits = processor(history, logits)
        if "seen" in self.rows:
            penalty = self.options.repetition_penalty
            logits = torch.where(self.rows["seen"], torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        for processor in self.bans:
            logits = processor(history, logits)
        if step < self.longest_minimum:
            logits[:, self.ends] = logits[:, self.ends].masked_fill(self.rows["minimum"][:, None] > step, -torch.inf)
        for processor in self.endings:
            logits = processor(history, logits)
        suppressed = self.suppressed if step else self.suppressed_first
        if len(suppressed):
            logits = logits.index_fill(1, suppressed, -torch.inf)
        return logits

    def _draw(self, logits: Tensor, step: int) -> Tensor:
        if self.options.top_h or self.options.eta_cutoff:  # their warpers raise on NaN, which the decoder reports
            logits = logits.nan_to_num(neginf=-torch.inf)
        for warper in self.warpers:
            logits = warper(None, logits)
        weights = logits.softmax(-1)
        cumulative = weights.cumsum(-1)
        # The first token past the draw. Rounding in the sum must not pick one that was ruled out.
        past = cumulative >= self.rows["draws"][:, step, None] * (cumulative * (weights > 0)).amax(-1, keepdim=True)
        return first_choice((past & (weights > 0)).float())
