"""Chooses each row's next token, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kv_lm_eval.engine.logprobs import first_choice
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.randomness import row_seed
from kv_lm_eval.engine.requests import Encoded


def _draws(request: Encoded, options: Options) -> np.ndarray:
    """A uniform number per step, from the seed, prompt and repeat alone: the same in any batch, under any setting."""
    generator = np.random.default_rng(row_seed(options.seed, request.prefilled + request.fed, request.repeat))
    return generator.random(options.max_new_tokens, dtype=np.float32)


class Sampler:
    def __init__(self, requests: Sequence[Encoded], options: Options, vocabulary: int, device: torch.device) -> None:
        self.options = options
        self.eos = torch.tensor([token for token in options.eos_token_id if token < vocabulary], device=device).long()
        minimum = options.min_new_tokens
        minimums = [options.min_length - len(request) if minimum is None else minimum for request in requests]
        self.longest_minimum = max(minimums)
        self.rows = {"minimum": torch.tensor(minimums, device=device)}  # per-row state
        if options.repetition_penalty != 1:
            self.rows["seen"] = torch.zeros(len(requests), vocabulary, dtype=torch.bool, device=device)
            for seen, request in zip(self.rows["seen"], requests, strict=True):
                seen[list({*request.prefilled, *request.fed})] = True
        self.warpers = LogitsProcessorList()
        if options.do_sample:
            self.rows["draws"] = torch.from_numpy(np.stack([_draws(each, options) for each in requests])).to(device)
            self.warpers.append(TemperatureLogitsWarper(options.temperature))
            self.warpers += [TopKLogitsWarper(options.top_k)] if options.top_k else []
            self.warpers += [TopPLogitsWarper(options.top_p)] if options.top_p < 1 else []

    def keep(self, rows: list[int]) -> None:
        self.rows = {name: state[rows] for name, state in self.rows.items()}

    def __call__(self, logits: Tensor, step: int) -> Tensor:
        """`logits` is (rows, vocabulary) in float32, and may be changed."""
        penalty, seen = self.options.repetition_penalty, self.rows.get("seen")
        if seen is not None:
            logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if step < self.longest_minimum:
            logits[:, self.eos] = logits[:, self.eos].masked_fill(self.rows["minimum"][:, None] > step, -torch.inf)
        if self.options.do_sample:
            weights = self.warpers(None, logits).softmax(-1)
            cumulative = weights.cumsum(-1)
            # The first token past the draw. Rounding in the sum must not pick one that was ruled out.
            past = cumulative >= self.rows["draws"][:, step, None] * (cumulative * (weights > 0)).amax(-1, keepdim=True)
            tokens = first_choice((past & (weights > 0)).float())
        else:
            tokens = first_choice(logits)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        return tokens
