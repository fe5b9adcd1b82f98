"""What a method sees, what it returns, and the classes that methods extend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.lazy import Tensor
from kv_lm_eval.methods.rotation import Rotation
from kv_lm_eval.plugins import Pluggable, is_built_in
from kv_lm_eval.validation import NonNegativeInt, PositiveInt

T = TypeVar("T")
SIZES = ("ratio", "budget", "window_size")


@dataclass(frozen=True)
class Entries:
    """What one layer keeps of each sequence: the first KV head's run of entries, then the second's, and so on."""

    keys: Tensor  # (batch, KV heads, budget, d), or (batch, KV heads * budget, d) with `lengths`
    values: Tensor
    indices: Tensor  # as keys without d: which of the layer's n entries each one stands for
    lengths: Tensor | None = None  # (batch, KV heads), where heads share the layer's budget unevenly
    bias: Tensor | None = None  # as indices, in float32: added to each entry's attention logit


def _absent(*_: object) -> Tensor:
    raise NotImplementedError("This layer has no attention statistics or random numbers.")


@dataclass
class Layer:
    """One layer's cache at a cut, for a batch of contexts of equal length. It holds no padding."""

    keys: Tensor  # (batch, KV heads, n, d), rotated
    values: Tensor
    queries: Tensor  # (batch, heads, n, d), rotated; online, only the method's `queries_read` newest
    positions: Tensor  # (batch, KV heads, n)
    scale: float  # of attention logits
    index: int
    rotation: Rotation | None = None  # present if the method `needs_rope`
    bias: Tensor | None = None  # online: what earlier cuts gave the entries
    column_sums: Callable[[int | None], Tensor] = _absent
    random: Callable[[], Tensor] = (
        _absent  # uniform, (batch, KV heads, n); fixed by the seed and the prompt, not by the batch
    )
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.keys.shape[2]

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes a value once for all the settings of a sweep. Callers must not change it."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def attention(self, last: int | None = None) -> Tensor:
        """Attention that each entry got from the `last` queries (default: all), as (batch, KV heads, n) float32.

        It is summed over those queries, and averaged over the query heads that share a KV head.
        """
        if last is not None and last < 1:
            raise UsageError(f"Invalid layer.attention(last={last}): it should be at least 1.")
        return self.column_sums(last)

    def grouped(self, by_head: Tensor) -> Tensor:
        """(batch, heads, ...) -> (batch, KV heads, group, ...)."""
        return by_head.unflatten(1, (self.keys.shape[1], -1))

    def take(self, indices: Tensor) -> Entries:
        """The entries at `indices`, (batch, KV heads, count)."""
        index = indices[..., None].expand(-1, -1, -1, self.keys.shape[-1])
        return Entries(self.keys.gather(2, index), self.values.gather(2, index), indices)

    def take_uneven(self, kept: Tensor, count: int) -> Entries:
        """The entries that `kept`, (batch, KV heads, n), marks: `count` of each sequence, over all its heads."""
        places = kept.flatten(1).byte().argsort(descending=True, stable=True)[:, :count]
        index = places[..., None].expand(-1, -1, self.keys.shape[-1])
        keys, values = (x.flatten(1, 2).gather(1, index) for x in (self.keys, self.values))
        return Entries(keys, values, places % self.length, lengths=kept.sum(-1))


@dataclass(frozen=True, kw_only=True)
class Method(Pluggable):
    """A method's fields are its parameters. The first line of its docstring appears in `kv-eval methods`."""

    reserved_names = (*Pluggable.reserved_names, *SIZES, "quantize", "parts")
    stochastic: ClassVar[bool] = False  # it calls `layer.random`
    other_names: ClassVar[tuple[str, ...]] = ()
    needs_rope: ClassVar[bool] = False
    needs_budget: ClassVar[bool] = False  # it takes no ratio
    meets_budget: ClassVar[bool] = True
    uneven: ClassVar[bool] = False  # it gives heads unequal lengths
    changes_entries: ClassVar[bool] = False  # it merges or alters what it keeps
    aliases: ClassVar[Mapping[str, str]] = {}  # other spelling -> field

    def for_model(self, model: ModelFacts) -> Self:
        """The method with whatever depends on the model filled in, such as a checkpoint."""
        return self

    def parts(self) -> Sequence["Method"]:
        """The methods that this one is built on."""
        return ()

    @cached_property
    def built_in(self) -> bool:
        """No part of it is a user's code, so what it gives needs no checks."""
        return all(is_built_in(type(each)) for each in (self, *self.parts()))


@dataclass(frozen=True, kw_only=True)
class Compressor(Method, ABC):
    """A method that cuts a layer to a budget. It is called only when the context is longer than the budget."""

    aliases: ClassVar[Mapping[str, str]] = {"observation_window": "num_recent"}
    has_online_form: ClassVar[bool] = False  # it can cut again and again, each time seeing the entries that are left
    accumulates: ClassVar[bool] = False  # online, it reads `attention()`: the sum over all queries so far
    # Online, `compress` is called at each cut, where otherwise scores alone decide. A user's own `compress` implies it.
    # For a class that declares it and does not accumulate, `attention()` is the newest query's.
    recompresses: ClassVar[bool] = False

    num_sink: NonNegativeInt = 0
    num_recent: NonNegativeInt | None = None
    online: bool = False  # cut again while tails are fed and tokens generated
    decode_interval: PositiveInt | None = None  # tokens between those cuts; giving it turns `online` on
    prefill_chunk: PositiveInt | None = None  # feed the context this many tokens at a time, and cut after each
    rerotate: bool = False  # renumber the kept entries, so that their positions have no gaps
    skip_layers: tuple[NonNegativeInt, ...] = ()  # never cut

    def __post_init__(self) -> None:
        super().__post_init__()
        online, name = self.online or self.decode_interval is not None, self.shown_name()
        if (online or self.prefill_chunk) and not self.has_online_form:
            raise UsageError(f"{name} has no online form, so it takes no online, decode_interval or prefill_chunk.")
        if (online or self.prefill_chunk) and type(self).allot is not Compressor.allot:
            raise UsageError(
                f"{name} overrides allot, but online and with prefill_chunk all layers have one budget. Override split."
            )
        if self.has_online_form and not self.only_evicts:
            object.__setattr__(self, "recompresses", True)
        if self.rerotate and self.uneven:
            raise UsageError(f"rerotate needs heads of equal length, so {name} does not take it.")
        object.__setattr__(self, "online", online)
        object.__setattr__(self, "decode_interval", self.decode_interval or 1 if online else None)
        object.__setattr__(self, "skip_layers", tuple(sorted(set(self.skip_layers))))

    @property
    def only_evicts(self) -> bool:
        """It is known to choose by scores alone and to change no entry, so a budget that keeps all does nothing."""
        steps = (getattr(type(self), name, Compressor.compress) for name in ("compress", "ranking"))
        return all(map(is_built_in, steps)) and not self.changes_entries

    def split(self, length: int, total: int) -> Budget:
        return Budget.fit(total, self.num_sink, self.num_recent or 0)

    def queries_read(self, total: int) -> int:
        """How many of the newest queries the method reads at an online cut, while it holds `total` entries."""
        return self.num_recent or 1

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        """A budget per compressed layer, `total` entries on average."""
        return [self.split(length, total)] * layers

    @abstractmethod
    def compress(self, layer: Layer, budget: Budget) -> Entries:
        """Exactly `budget.total` entries per KV head, on average over the layer's heads."""
