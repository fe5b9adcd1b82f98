"""What a method sees, what it returns, and the classes that methods extend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.validation import NonNegativeInt, PositiveInt, convert_fields

T = TypeVar("T")


@dataclass(frozen=True)
class Entries:
    """What one layer keeps of each sequence: the first KV head's run of entries, then the second's, and so on."""

    keys: Tensor  # (batch, KV heads, budget, d), or (batch, KV heads * budget, d) with `lengths`
    values: Tensor
    indices: Tensor  # as keys without d: which of the layer's n entries each one stands for
    lengths: Tensor | None = None  # (batch, KV heads), where heads share the layer's budget unevenly


@dataclass
class Layer:
    """One layer's cache after prefill, for a batch of contexts of equal length. It holds no padding."""

    keys: Tensor  # (batch, KV heads, n, d), rotated
    values: Tensor
    column_sums: Callable[[int | None], Tensor]
    random: Callable[[], Tensor]  # uniform, (batch, KV heads, n); fixed by the seed and the prompt, not by the batch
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
        return self.column_sums(last)

    def take(self, indices: Tensor) -> Entries:
        """The entries at `indices`, (batch, KV heads, count)."""
        index = indices[..., None].expand(-1, -1, -1, self.keys.shape[-1])
        return Entries(self.keys.gather(2, index), self.values.gather(2, index), indices)


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method's fields are its parameters. The first line of its docstring appears in `kv-eval methods`."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it with any fix that changes results, so that stored ones are not reused
    stochastic: ClassVar[bool] = False  # it calls `layer.random`
    aliases: ClassVar[Mapping[str, str]] = {}  # other spelling -> field

    def __post_init__(self) -> None:
        convert_fields(self)


@dataclass(frozen=True, kw_only=True)
class Compressor(Method, ABC):
    """A method that cuts a layer to a budget. It is called only when the context is longer than the budget."""

    aliases: ClassVar[Mapping[str, str]] = {"observation_window": "num_recent"}
    # Online, `score` is called at each cut, also with entries that are evicted or still to come. So an entry's score
    # may depend only on that entry and on `attention(last=1)`, or on `attention()` if the method `accumulates`.
    has_online_form: ClassVar[bool] = False
    accumulates: ClassVar[bool] = False

    num_sink: NonNegativeInt = 0
    num_recent: NonNegativeInt | None = None
    online: bool = False  # cut again while tails are fed and tokens generated
    decode_interval: PositiveInt | None = None  # tokens between those cuts; giving it turns `online` on
    prefill_chunk: PositiveInt | None = None  # feed the context this many tokens at a time, and cut after each
    rerotate: bool = False  # renumber the kept entries, so that their positions have no gaps
    skip_layers: tuple[NonNegativeInt, ...] = ()  # never cut

    def __post_init__(self) -> None:
        super().__post_init__()
        online = self.online or self.decode_interval is not None
        if (online or self.prefill_chunk) and not self.has_online_form:
            raise UsageError(
                f"{self.name} has no online form, so it takes no online, decode_interval or prefill_chunk."
            )
        object.__setattr__(self, "online", online)
        object.__setattr__(self, "decode_interval", self.decode_interval or 1 if online else None)
        object.__setattr__(self, "skip_layers", tuple(sorted(set(self.skip_layers))))

    def split(self, length: int, total: int) -> Budget:
        return Budget.fit(total, self.num_sink, self.num_recent or 0)

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        """A budget per compressed layer, `total` entries on average."""
        return [self.split(length, total)] * layers

    @abstractmethod
    def compress(self, layer: Layer, budget: Budget) -> Entries:
        """Exactly `budget.total` entries per KV head, on average over the layer's heads."""
