"""Checks what a user's method gives the engine, and names its mistakes.

The checks wait for the device. Built-in methods are spared them, and pass them in the tests.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from kv_lm_eval.errors import NonFiniteLogitsError, UsageError
from kv_lm_eval.methods.base import Compressor, Entries, Layer, Method
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.recoding import Recoded, Recoder


def _culprit(method: Method) -> str:
    """The user's class, which may be a part of a built-in method."""
    return next(each for each in (*method.parts(), method) if not each.built_in).shown_name()


def _name(method: Method, function: str) -> str:
    return f"{_culprit(method)}.{function}"


def _checked_budget(method: Compressor, function: str, budget: Any, length: int) -> Budget:
    parts: Any = (budget.sinks, budget.slots, budget.recent) if isinstance(budget, Budget) else [None]
    if not all(isinstance(part, Integral) and int(part) >= 0 for part in parts):
        raise UsageError(f"{_name(method, function)} gave {budget!r}, not a Budget of whole numbers from 0 up.")
    sinks, slots, recent = map(int, parts)
    return Budget(sinks, slots, recent, budget.shrunk).at_most(length)


def checked_split(method: Compressor, length: int, total: int) -> Budget:
    budget = method.split(length, total)
    return budget if method.built_in else _checked_budget(method, "split", budget, length)


def checked_allot(method: Compressor, length: int, total: int, layers: int) -> list[Budget]:
    budgets = method.allot(length, total, layers)
    if method.built_in:
        return budgets
    if not isinstance(budgets, list | tuple) or len(budgets) != layers:
        raise UsageError(f"{_name(method, 'allot')} gave {budgets!r}, not a Budget for each of {layers} layers.")
    function = "split" if type(method).allot is Compressor.allot else "allot"
    return [_checked_budget(method, function, budget, length) for budget in budgets]


@contextmanager
def lent(method: Method, layer: Layer, *entries: Entries | None) -> Iterator[Layer]:
    """The layer for a user's method. The model and other settings go on to use its tensors, and those of `entries`."""
    if method.built_in:
        yield layer
        return
    tensors = [(name, getattr(layer, name)) for name in ("keys", "values", "queries", "positions")]
    tensors += [(name, getattr(each, name)) for each in entries if each for name in ("keys", "values", "indices")]
    counted = [(name, tensor, tensor._version) for name, tensor in tensors if not tensor.is_inference()]

    def random() -> Tensor:
        if not method.stochastic:
            raise UsageError(f"{_culprit(method)} calls layer.random(), so it needs stochastic = True.")
        return layer.random()

    yield replace(layer, column_sums=lambda last: layer.column_sums(last).clone(), random=random)
    for name, tensor, version in counted:
        if tensor._version != version:
            raise UsageError(f"{_culprit(method)} changed the layer's {name} in place. Change a clone() of them.")


def _check_tensor(name: str, what: str, value: Any, shapes: list[tuple[int, ...]], hint: str = "") -> None:
    if not isinstance(value, torch.Tensor):
        raise UsageError(f"{name} gave {what} of type {type(value).__name__}, not a tensor.")
    if value.shape not in shapes:
        raise UsageError(f"{name} gave {what} of shape {tuple(value.shape)}, not {shapes[0]}{hint}.")


def _refuse_numbers(name: str, what: str, wrong: Tensor, layer: Layer) -> None:
    if not wrong.any():
        return
    if not (layer.keys.isfinite().all() and layer.values.isfinite().all()):  # the model overflowed first
        raise NonFiniteLogitsError(name)
    raise UsageError(f"{name} gave {what} in layer {layer.index}.")


def check_scores(method: Method, function: str, scores: Any, layer: Layer, counts: range) -> None:
    """`counts` are the numbers of scores that a head may have."""
    name = _name(method, function)
    shapes = [(*layer.keys.shape[:2], count) for count in reversed(counts)]
    _check_tensor(name, "scores", scores, shapes, ": batch, KV heads, entries")
    if scores.is_complex():
        raise UsageError(f"{name} gave scores of dtype {scores.dtype}, which cannot be ranked.")
    if scores.device != layer.keys.device:
        raise UsageError(f"{name} gave scores on {scores.device}, and the keys are on {layer.keys.device}.")


def refuse_nan_scores(method: Method, scores: Tensor, layer: Layer) -> None:
    _refuse_numbers(_name(method, "score"), "NaN scores", scores.isnan(), layer)


def _checked_tensors(name: str, entries: Any, layer: Layer, total: int) -> Entries:
    """`total` entries per KV head, on the layer's device and in its dtypes."""
    if not isinstance(entries, Entries):
        raise UsageError(f"{name} gave a {type(entries).__name__}, not Entries. layer.take(indices) makes them.")
    batch, heads, _, d = layer.keys.shape
    shape = (batch, heads, total) if entries.lengths is None else (batch, heads * total)
    shapes = {"indices": shape, "keys": (*shape, d), "values": (*shape, d), "bias": shape, "lengths": (batch, heads)}
    dtypes = {"keys": layer.keys.dtype, "values": layer.values.dtype, "bias": torch.float32}
    checked = {}
    for what, expected in shapes.items():
        if (tensor := getattr(entries, what)) is None and what in ("bias", "lengths"):
            continue
        _check_tensor(name, what, tensor, [expected], f": each KV head keeps {total} entries")
        if not (tensor.is_floating_point() if what in dtypes else tensor.dtype in (torch.int32, torch.int64)):
            wanted = "floats" if what in dtypes else "integers"
            raise UsageError(f"{name} gave {what} of dtype {tensor.dtype}, not {wanted}.")
        checked[what] = tensor = tensor.to(layer.keys.device, dtypes.get(what, torch.int64))
        weights = tensor.clamp(min=0) if what == "bias" else tensor  # a bias of -inf hides its entry
        _refuse_numbers(name, f"NaN or infinite {what}", ~weights.isfinite(), layer)
    return Entries(**checked)


def _in_order(name: str, entries: Entries, layer: Layer, total: int) -> Entries:
    """Each head's entries by position, as later cuts expect them."""
    batch, heads = layer.keys.shape[:2]
    indices = entries.indices.flatten(1)
    lengths = indices.new_full((batch, heads), total) if entries.lengths is None else entries.lengths
    if (lengths < 0).any() or (lengths.sum(1) != heads * total).any():
        raise UsageError(f"{name} gave lengths {lengths.tolist()}. Each row must add up to {heads * total}.")
    _refuse_numbers(name, f"indices outside 0 to {layer.length - 1}", (indices < 0) | (indices >= layer.length), layer)
    slots = torch.arange(heads * total, device=indices.device)
    head_of_slot = (slots[:, None] >= lengths.cumsum(1)[:, None]).sum(2)
    places, order = (head_of_slot * layer.length + indices).sort()
    _refuse_numbers(name, "repeated indices", places[:, 1:] == places[:, :-1], layer)
    rows = torch.arange(batch, device=indices.device)[:, None]

    def ordered(tensor: Tensor) -> Tensor:
        by_row = tensor.flatten(1, entries.indices.dim() - 1)
        return by_row[rows, order].view(tensor.shape)

    bias = None if entries.bias is None else ordered(entries.bias)
    return Entries(ordered(entries.keys), ordered(entries.values), ordered(entries.indices), entries.lengths, bias)


def checked_compress(method: Compressor, layer: Layer, budget: Budget, needs_even: bool) -> Entries:
    """`needs_even` says that what follows cannot take heads of unequal length."""
    if method.built_in:
        return method.compress(layer, budget)
    name = _name(method, "compress")
    with lent(method, layer) as own:
        entries = _checked_tensors(name, method.compress(own, budget), layer, budget.total)
    if needs_even and entries.lengths is not None:
        raise UsageError(f"{name} gave heads lengths of their own, so it takes no quantize, online or prefill_chunk.")
    return _in_order(name, entries, layer, budget.total)


def checked_recode(
    method: Recoder, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int
) -> list[Recoded]:
    if method.built_in:
        return method.recode(layer, entries, below, above, layers)
    name, given = _name(method, "recode"), [each for each in (below, entries) if each]
    with lent(method, layer, entries, below) as own:
        recoded = method.recode(own, entries, below, above, layers)
    if not isinstance(recoded, list | tuple) or not all(isinstance(each, Recoded) for each in recoded):
        raise UsageError(f"{name} should give a list of Recoded.")
    if len(recoded) > len(given):
        raise UsageError(f"{name} gave {len(recoded)} layers, and was given {len(given)}.")
    checked = []
    for before, after in zip(given[len(given) - len(recoded) :], recoded, strict=True):
        own_entries = _checked_tensors(name, after.entries, layer, before.indices.shape[2])
        if not own_entries.indices.equal(before.indices.to(layer.keys.device)):
            raise UsageError(f"{name} changed the indices. It must keep every entry in its place.")
        size = torch.as_tensor(after.bytes if isinstance(after.bytes, int | float | torch.Tensor) else torch.nan)
        if size.shape not in ((), (len(layer.keys),)) or not (size.isfinite() & (size >= 0)).all():
            raise UsageError(f"{name} gave {after.bytes!r} bytes, not a size for each sequence or one for all.")
        checked.append(Recoded(own_entries, after.bytes))
    return checked
