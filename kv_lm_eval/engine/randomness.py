"""Random numbers that depend on the seed, the prompt and the repeat, and never on the batch."""

import hashlib

import torch
from torch import Tensor

from kv_lm_eval.engine.requests import Tokens

_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, with well-mixed bits


def row_seed(seed: int, tokens: Tokens, repeat: int) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, tokens, repeat)).encode()).digest()[:7])


def _mixed(numbers: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        numbers = numbers * multiplier  # wraps around
        numbers = numbers ^ (numbers >> 32)
    return numbers


def entry_noise(seeds: Tensor, layer: int, positions: Tensor, newest: Tensor | int) -> Tensor:
    """A uniform number in [0, 1) per entry of (rows, KV heads, n) positions, drawn anew for each `newest` position."""
    heads = torch.arange(positions.shape[1], device=positions.device)[:, None]
    runs = _mixed(_mixed(seeds.to(positions.device)[:, None, None] + newest) + (layer << 16) + heads)
    return (_mixed(runs + positions) & (2**24 - 1)).float() / 2**24
