"""Turns keys to other positions, with the model's own RoPE."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from kv_lm_eval.methods.lazy import Tensor, torch


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]  # one per pair of numbers; none in a layer without RoPE
    interleaved: bool = False  # pairs are neighbours, not the two halves

    def turn(self, keys: Tensor, steps: Tensor) -> Tensor:
        """Keys (..., d) as they would be `steps` (...) positions later."""
        angles = self._angles(steps)
        return self._apply(keys, angles.cos(), angles.sin())

    def mean_turn(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """The mean of the vectors turned by each of `steps`, (count,)."""
        angles = self._angles(steps)
        return self._apply(vectors, angles.cos().mean(0), angles.sin().mean(0))

    def _angles(self, steps: Tensor) -> Tensor:
        return steps[..., None] * _on_device(self.frequencies, steps.device)

    def _apply(self, keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs = len(self.frequencies)
        shape, axis = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)
        x, y = keys[..., : 2 * pairs].float().unflatten(-1, shape).unbind(axis)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(-2)
        return torch.cat([turned.to(keys.dtype), keys[..., 2 * pairs :]], -1)

    def renumber(self, keys: Tensor, positions: Tensor, following: Tensor | int) -> Tensor:
        """Closes the gaps between (..., count, d) keys, so that they end just before the position `following`.

        RoPE sees only distances, so this equals numbering them from 0 and going on from their count.
        """
        count = positions.shape[-1]
        return self.turn(keys, following + torch.arange(-count, 0, device=keys.device) - positions)


@cache
def _on_device(frequencies: tuple[float, ...], device: "torch.device") -> Tensor:
    return torch.tensor(frequencies, device=device)


def candidate_rotations(model: Any) -> list[Rotation]:
    found = {
        tuple(each.float().flatten().tolist()) for name, each in model.named_buffers() if name.endswith("inv_freq")
    }
    return [Rotation(()), *(Rotation(each, interleaved) for each in sorted(found) for interleaved in (False, True))]


def find_rotation(candidates: Iterable[Rotation], before: Tensor, after: Tensor, steps: int) -> Rotation | None:
    """The rotation that explains how a layer's keys changed when their positions moved, if one does."""
    moved = torch.tensor(steps, device=before.device)
    errors = {
        each: float((each.turn(before, moved).float() - after.float()).norm() / after.float().norm())
        for each in candidates
        if 2 * len(each.frequencies) <= before.shape[-1]
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < max(1e-3, 4 * torch.finfo(before.dtype).eps) else None
