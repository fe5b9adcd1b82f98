"""Recurrent, linear and convolutional layers among a model's attention layers.

Such a mixer is the model's own module. The engine unpacks a pass into its rows, calls the module with a stock cache
that holds those rows' states, and packs the outputs again.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from kv_lm_eval.engine.overrides import overriding
from kv_lm_eval.errors import UnsupportedModelError

_KINDS = ("conv_states", "recurrent_states")
_SCAN_ROWS = 4  # per call with several tokens: scans pad each row to a chunk, and are quadratic in that
_Place = tuple[int, str, int]  # in a stock cache: the layer, the kind and the state's number


def _held(cache: Any, layer: int) -> dict[_Place, Tensor]:
    states = ((kind, getattr(cache.layers[layer], kind, {})) for kind in _KINDS)
    return {(layer, kind, at): state for kind, own in states for at, state in own.items() if state is not None}


@dataclass(frozen=True)
class States:
    """Each tensor's first axis is a slot. A model without mixers has no tensors."""

    tensors: dict[_Place, Tensor]

    def take(self, slots: Sequence[int]) -> "States":
        return States({place: state[list(slots)] for place, state in self.tensors.items()})

    def put(self, slots: Sequence[int], states: "States") -> None:
        for place, state in states.tensors.items():
            self.tensors[place][list(slots)] = state


@dataclass(frozen=True)
class Runs:
    """Consecutive rows of a pass."""

    states: States
    slots: Sequence[int]  # per row: the state that it starts from
    counts: Sequence[int]  # per row: its tokens
    fresh: bool = False  # the rows start their texts
    keep: bool = True  # the states after them go back to their slots


def _batches(every: Sequence[Runs]) -> Iterator[tuple[Runs, list[int], Tensor]]:
    """Rows of one length: their slots, and their places in the pass as (rows, count)."""
    first = 0
    for runs in every:
        by_count = defaultdict(list)
        for slot, count in zip(runs.slots, runs.counts, strict=True):
            by_count[count].append((slot, first))
            first += count
        for count, rows in by_count.items():
            for part in torch.tensor(rows).split(len(rows) if count == 1 else _SCAN_ROWS):
                yield runs, part[:, 0].tolist(), part[:, 1:] + torch.arange(count)


@dataclass(frozen=True)
class _Mixer:
    module: Any
    layer: int
    input_name: str
    cache_name: str


@dataclass(frozen=True, eq=False)
class Recurrence:
    mixers: Sequence[_Mixer] = ()
    blank: Any = None  # the stock cache before any token
    used: Any = None  # ... and after some
    continues: bool = True  # after a state, the mixers take several tokens at once

    def __bool__(self) -> bool:
        return bool(self.mixers)

    @cached_property
    def _examples(self) -> dict[_Place, Tensor]:
        return {place: state for mixer in self.mixers for place, state in _held(self.used, mixer.layer).items()}

    @cached_property
    def state_bytes(self) -> int:
        return sum(state[0].nbytes for state in self._examples.values())

    def zeros(self, slots: int) -> States:
        """The state before any token."""
        return States({place: state.new_zeros(slots, *state.shape[1:]) for place, state in self._examples.items()})

    def _cache(self, layer: int, states: Mapping[_Place, Tensor] | None) -> Any:
        cache = copy(self.blank if states is None else self.used)
        cache.layers = list(cache.layers)
        own = cache.layers[layer] = copy(cache.layers[layer])
        vars(own).update({name: copy(value) for name, value in vars(own).items() if isinstance(value, dict)})
        vars(own).update({name: x.clone() for name, x in vars(own).items() if isinstance(x, Tensor) and not x.dim()})
        for (_, kind, at), state in (states or {}).items():
            getattr(own, kind)[at] = state
        return cache

    def _mix(self, mixer: _Mixer, forward: Callable[..., Tensor], batches: Any, *args: Any, **kwargs: Any) -> Tensor:
        packed, out = (args[0] if args else kwargs[mixer.input_name])[0], None
        for runs, slots, places in batches:
            own = {place: state for place, state in runs.states.tensors.items() if place[0] == mixer.layer}
            cache = self._cache(mixer.layer, None if runs.fresh else {place: own[place][slots] for place in own})
            pieces = [packed[places]] if runs.fresh or self.continues else packed[places].split(1, 1)
            mixed = torch.cat([forward(**{mixer.input_name: piece, mixer.cache_name: cache}) for piece in pieces], 1)
            out = mixed.new_zeros(len(packed), mixed.shape[-1]) if out is None else out
            out[places] = mixed
            for place, state in _held(cache, mixer.layer).items() if runs.keep else ():
                own[place][slots] = state.to(own[place].dtype)
        assert out is not None
        return out[None]

    def mixing(self, runs: Sequence[Runs] | None) -> AbstractContextManager[None]:
        if self and runs is None:
            raise UnsupportedModelError("This does not run on a model with recurrent layers.")
        batches = list(_batches(runs)) if self and runs else []
        return overriding({x.module: partial(self._mix, x, x.module.forward, batches) for x in self.mixers if batches})


def find_recurrence(model: Any, ids: Tensor, used: Any) -> Recurrence:
    """Mixers are the innermost modules that put a state into the stock cache. `used` is that cache after `ids`."""
    layers = range(len(getattr(used, "layers", ())))
    if not any(_held(used, layer) for layer in layers):
        return Recurrence()
    if type(used) is not DynamicCache:
        raise UnsupportedModelError("it keeps its recurrent state in a cache class of its own")
    mixers, inputs, known = list[_Mixer](), list[Tensor](), set[_Place]()

    def note(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        names = list(inspect.signature(module.forward).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        for name, cache in given.items():
            if isinstance(cache, Cache) and (new := {x for layer in layers for x in _held(cache, layer)} - known):
                text = given.get(names[0])
                if not all(isinstance(x, Tensor) and x.dim() == 3 and x.shape[:2] == ids.shape for x in (text, output)):
                    raise UnsupportedModelError(f"its {type(module).__name__} holds state, and is no plain mixer")
                known.update(new)
                mixers.append(_Mixer(module, new.pop()[0], names[0], name))
                inputs.append(given[names[0]])

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        model(input_ids=ids, use_cache=True)
    found = Recurrence(mixers, DynamicCache(config=model.config), used)
    one_of_each = {type(mixer.module): (mixer, text) for mixer, text in zip(mixers, inputs, strict=True)}
    return replace(found, continues=all(_continues(found, *each) for each in one_of_each.values()))


def _continues(recurrence: Recurrence, mixer: _Mixer, text: Tensor) -> bool:
    """Some mixers ignore their state unless they are given one token at a time. In 16 bits rounding could hide that."""

    def outputs(sizes: list[int], spoiled: str = "") -> Tensor:
        cache, found = recurrence._cache(mixer.layer, None), []
        for piece in text[:, : sum(sizes)].split(sizes, 1):
            for (_, kind, _), state in _held(cache, mixer.layer).items():
                state.add_(100 * (kind == spoiled))
            found.append(mixer.module(**{mixer.input_name: piece, mixer.cache_name: cache}))
        return torch.cat(found, 1).float()

    whole, stepped = outputs([8, 4]), outputs([8, *[1] * 4])
    kinds = {kind for _, kind, _ in _held(recurrence.used, mixer.layer)}
    reads_all = not any(torch.equal(outputs([8, 4], kind), whole) for kind in kinds)
    return reads_all and bool((whole - stepped).abs().max() <= 16 * torch.finfo(text.dtype).eps * stepped.abs().max())
