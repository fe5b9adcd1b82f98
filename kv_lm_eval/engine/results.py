"""What the engine returns."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CacheSize:
    """The context's cache after compression. Under an online setting: the whole cache when the request ended."""

    seen: float  # entries per KV head before compression, averaged over the compressed layers
    kept: float  # the same after compression
    bytes: int  # keys and values of all layers
    dense_bytes: int
    position_bytes: int  # bookkeeping beside `bytes`: each entry's position
    shrunk: bool  # the budget was too small for the sinks and the window asked for
    computed: bool = False  # the format is simulated in floats; both byte counts then take exact numbers as 16 bits

    @property
    def kept_fraction(self) -> float:
        return self.kept / self.seen if self.seen else 1.0


@dataclass(frozen=True)
class Score:
    token_logprobs: list[float]
    token_is_greedy: list[bool]  # the token was the model's first choice
    cache: CacheSize
    divergence: float | None = None  # with `compare`: KL(dense || setting) in nats, summed over the tail's tokens
    agreed: int | None = None  # ... and at how many of them the first choice was dense's

    @property
    def is_greedy(self) -> bool:
        return all(self.token_is_greedy)

    @property
    def logprob(self) -> float:
        return math.fsum(self.token_logprobs)


@dataclass(frozen=True)
class Generation:
    text: str  # cut before a stop string, and without special tokens, save those that mark reasoning
    tokens: list[int]  # up to and including the token that stopped it
    finish_reason: Literal["eos", "stop", "length"]
    cache: CacheSize
    answer: str | None  # the text without its reasoning; None if the reply ended before that did
