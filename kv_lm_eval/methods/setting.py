"""A method with its size: one row of a table."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods.base import Compressor, Method
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.dense import Dense
from kv_lm_eval.methods.registry import method_class
from kv_lm_eval.validation import PositiveInt, convert_fields, converted

SIZES = ("ratio", "budget", "window_size")


@dataclass(frozen=True)
class Setting:
    """`ratio=4` keeps a quarter of the context; `budget=512` keeps 512 entries per layer and KV head on average."""

    method: Method
    ratio: float | None = None
    budget: PositiveInt | None = None

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.ratio is not None and self.budget is not None:
            raise UsageError("Give ratio or budget, not both: ratio=4 keeps a quarter, budget=512 keeps 512 entries.")
        if self.ratio is not None and self.ratio < 1:
            hint = f" To remove {self.ratio:.0%}, give {1 / (1 - self.ratio):.3g}." if 0 < self.ratio < 1 else ""
            raise UsageError(f"Invalid ratio={self.ratio:g}: it should be at least 1, and 4 means 4:1.{hint}")
        if isinstance(self.method, Compressor):
            if self.ratio is None and self.budget is None:
                raise UsageError(f"{self.method.name} needs a size: ratio (4 keeps a quarter) or budget (entries).")
        elif self.budget is not None or self.ratio not in (None, 1):
            raise UsageError(f"{self.method.name} keeps everything, so it takes no ratio or budget.")
        else:
            object.__setattr__(self, "ratio", None)

    @staticmethod
    def parameter_names(method: object) -> list[str]:
        kind = method_class(method)
        return [*SIZES, *(field.name for field in fields(kind)), *kind.aliases]

    @classmethod
    def create(cls, method: object, /, **parameters: Any) -> "Setting":
        """For example `Setting.create("snapkv", ratio=4, kernel=5)`. Numbers may be given as text."""
        kind, names = method_class(method), cls.parameter_names(method)
        given: dict[str, Any] = {}
        for name, value in parameters.items():
            if name not in names:
                raise unknown_name(f"{kind.name} parameter", name, names)
            field = kind.aliases.get(name, name)
            if field in given:
                raise UsageError(f"{field} is given twice, under two of its names.")
            given[field] = value
        ratio, budget, window = (given.pop(name, None) for name in SIZES)
        built = kind(**given)
        if window is not None:
            if ratio is not None or budget is not None:
                raise UsageError("Give one of ratio, budget and window_size: budget = window_size + num_sink.")
            budget = converted("window_size", window, PositiveInt) + getattr(built, "num_sink", 0)
        return cls(built, ratio, budget)

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """For example `Setting.parse("snapkv:ratio=4:kernel=5")`: the inverse of `str`."""
        method, parameters = split_setting(text)
        return cls.create(method, **parameters)

    def describe(self) -> dict[str, Any]:
        """All that decides the setting's results, with defaults filled in."""
        head = {"method": self.method.name, "method_version": self.method.version}
        return {**head, "ratio": self.ratio, "budget": self.budget, **asdict(self.method)}

    @property
    def online(self) -> bool:
        return getattr(self.method, "online", False)

    def total(self, length: int) -> int:
        """The budget for `length` entries."""
        return self.budget or max(1, length // exact(self.ratio or 1))

    def span(self, context: int, length: int) -> int:
        """The most positions that attention spans while `length` tokens are fed, the first `context` compressed."""
        method = self.method
        if not (isinstance(method, Compressor) and method.rerotate) or method.skip_layers:
            return length
        total = self.total(length if method.online else context)
        prefill = min(context, total + method.prefill_chunk) if method.prefill_chunk else context
        after = total + (method.decode_interval or length - context)
        return min(length, max(prefill, after))

    def allot(self, length: int, layers: int) -> list[Budget] | None:
        """Each compressed layer's budget for `length` entries, or None where they all fit."""
        if not isinstance(self.method, Compressor):
            return None
        total = self.total(length)
        return self.method.allot(length, total, layers) if length > total else None

    def __str__(self) -> str:
        defaults = asdict(type(self.method)())
        changed = {name: value for name, value in asdict(self.method).items() if value != defaults[name]}
        shown = {"ratio": self.ratio, "budget": self.budget, **changed}
        if shown.get("decode_interval") == 1:  # online says it all
            del shown["decode_interval"]
        parts = (f"{name}={spelling(value)}" for name, value in shown.items() if value is not None)
        return ":".join([self.method.name, *parts])


def spelling(value: Any) -> str:
    """A parameter's value as a user types it."""
    if isinstance(value, tuple):
        return "+".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def split_setting(text: str) -> tuple[str, dict[str, str]]:
    method, *parts = text.split(":")
    parameters: dict[str, str] = {}
    for part in parts:
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals or name in parameters:
            raise UsageError(f"Cannot read {part!r} in {text!r}. Write each parameter once, as in snapkv:kernel=5.")
        parameters[name] = value
    return method, parameters


DENSE = Setting(Dense())
