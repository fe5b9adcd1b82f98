"""A method with its size: one row of a table."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods.base import SIZES, Compressor, Method
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.dense import Dense
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.mistakes import checked_allot
from kv_lm_eval.methods.recoding import Recoder
from kv_lm_eval.methods.registry import method_class, registered_methods
from kv_lm_eval.plugins import spelling, split_parameters
from kv_lm_eval.validation import PositiveInt, convert_fields, converted


@dataclass(frozen=True)
class Setting:
    """`ratio=4` keeps a quarter of the context; `budget=512` keeps 512 entries per layer and KV head on average."""

    method: Method
    ratio: float | None = None
    budget: PositiveInt | None = None
    quantize: Recoder | None = None  # then stores what the method keeps

    def __post_init__(self) -> None:
        convert_fields(self)
        for method in filter(None, (self.method, *self.method.parts(), self.quantize)):
            _check_users_method(method)
        if self.ratio is not None and self.budget is not None:
            raise UsageError("Give ratio or budget, not both: ratio=4 keeps a quarter, budget=512 keeps 512 entries.")
        if self.ratio is not None and self.ratio < 1:
            hint = f" To remove {self.ratio:.0%}, give {1 / (1 - self.ratio):.3g}." if 0 < self.ratio < 1 else ""
            raise UsageError(f"Invalid ratio={self.ratio:g}: it should be at least 1, and 4 means 4:1.{hint}")
        if self.quantize and not (self.quantize.stacks and isinstance(self.method, Compressor)):
            raise UsageError("quantize takes kivi or kvquant, and follows a method that evicts or merges.")
        if self.quantize and (self.cuts_while_feeding or self.method.uneven or getattr(self.method, "rerotate", False)):
            raise UsageError("quantize needs a single cut, heads of equal length, and no rerotate.")
        if isinstance(self.method, Recoder):
            if self.budget is not None:
                raise UsageError(
                    f"{self.method.shown_name()} keeps every entry. Give ratio or {self.method.knob}, not budget."
                )
            if self.ratio not in (None, 1):
                object.__setattr__(self, "method", self.method.at_ratio(self.ratio))
        elif isinstance(self.method, Compressor):
            if self.ratio is None and self.budget is None:
                raise UsageError(
                    f"{self.method.shown_name()} needs a size: ratio (4 keeps a quarter) or budget (entries)."
                )
            if self.method.needs_budget and self.budget is None:
                raise UsageError(f"{self.method.shown_name()} cuts as it decodes, so it needs a budget, not a ratio.")
        elif self.budget is not None or self.ratio not in (None, 1):
            raise UsageError(f"{self.method.shown_name()} keeps everything, so it takes no ratio or budget.")
        else:
            object.__setattr__(self, "ratio", None)

    @staticmethod
    def parameter_names(method: object) -> list[str]:
        kind = method_class(method)
        return [*SIZES, "quantize", *(field.name for field in fields(kind)), *kind.aliases]

    @classmethod
    def create(cls, method: object, /, **parameters: Any) -> "Setting":
        """For example `Setting.create("snapkv", ratio=4, kernel=5)`. Numbers may be given as text."""
        ratio, budget, window = (parameters.pop(name, None) for name in SIZES)
        stacked = parameters.pop("quantize", None)
        built = build_method(method, parameters)
        if isinstance(built, Recoder) and ratio is not None and built.knob in parameters:
            raise UsageError(f"Give ratio or {built.knob}, not both.")
        if window is not None:
            if ratio is not None or budget is not None:
                raise UsageError("Give one of ratio, budget and window_size: budget = window_size + num_sink.")
            budget = converted("window_size", window, PositiveInt) + getattr([built, *built.parts()][-1], "num_sink", 0)
        return cls(built, ratio, budget, stacked and nested_method(str(stacked)))

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """For example `Setting.parse("snapkv:ratio=4:kernel=5")`: the inverse of `str`."""
        method, parameters = split_setting(text)
        return cls.create(method, **parameters)

    def describe(self) -> dict[str, Any]:
        """All that decides the setting's results, with defaults filled in."""
        return {"ratio": self.ratio, "budget": self.budget, **_described(self.method)} | (
            {"quantize": _described(self.quantize)} if self.quantize else {}
        )

    @property
    def recoder(self) -> Recoder | None:
        return self.method if isinstance(self.method, Recoder) and self.ratio != 1 else self.quantize

    def for_model(self, model: ModelFacts) -> "Setting":
        return replace(
            self, method=self.method.for_model(model), quantize=self.quantize and self.quantize.for_model(model)
        )

    @property
    def online(self) -> bool:
        return getattr(self.method, "online", False)

    @property
    def cuts_while_feeding(self) -> bool:
        return self.online or bool(getattr(self.method, "prefill_chunk", None))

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
        return checked_allot(self.method, length, total, layers) if length > total else None

    def __str__(self) -> str:
        shown = {"ratio": self.ratio, "budget": self.budget, **_changed(self.method)}
        if isinstance(self.method, Recoder) and self.ratio is not None:
            del shown[self.method.knob]
        if self.quantize:
            shown["quantize"] = "+".join(
                [
                    self.quantize.shown_name(),
                    *(f"{name}={spelling(value)}" for name, value in _changed(self.quantize).items()),
                ]
            )
        if shown.get("decode_interval") == 1 and shown.get("online"):  # online says it all
            del shown["decode_interval"]
        parts = (f"{name}={spelling(value)}" for name, value in shown.items() if value is not None)
        return ":".join([self.method.shown_name(), *parts])


def _check_users_method(method: Method) -> None:
    name = method.shown_name()
    if not (method.built_in or isinstance(method, Compressor | Recoder)):
        raise UsageError(f"{name} would never be called. Extend Eviction, Compressor or Quantiser.")
    method.refuse_changed_files()
    try:
        hash(method)
    except TypeError:
        raise UsageError(f"{name} has a parameter that cannot be hashed. Use a tuple in place of a list.") from None


def build_method(name: object, parameters: Mapping[str, Any]) -> Method:
    kind, names = method_class(name), Setting.parameter_names(name)
    given: dict[str, Any] = {}
    for parameter, value in parameters.items():
        if parameter not in names or parameter in (*SIZES, "quantize"):
            raise unknown_name(f"{name} parameter", parameter, (each for each in names if each != parameter))
        field = kind.aliases.get(parameter, parameter)
        if field in given:
            raise UsageError(f"{field} is given twice, under two of its names.")
        given[field] = value
    return kind(**given)


def nested_method(text: str, **parameters: Any) -> Any:
    """A method that is another's parameter, with its own after `+`."""
    name, own = split_setting(text.replace("+", ":"))
    return build_method(name, own | parameters)


def _changed(method: Method) -> dict[str, Any]:
    """The parameters that differ from their defaults. A recoder's size comes first, and always."""
    defaults, own = _parameters(type(method)()), _parameters(method)
    size = {method.knob: own[method.knob]} if isinstance(method, Recoder) else {}
    return size | {name: value for name, value in own.items() if value != defaults[name]}


def _parameters(method: Method) -> dict[str, Any]:
    values = {field.name: getattr(method, field.name) for field in fields(method) if field.repr}
    return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}


def _described(method: Method) -> dict[str, Any]:
    described = {"method": method.shown_name(), "method_version": method.version, **_parameters(method)}
    described |= method.users_identity()
    parts = [_described(part) for part in method.parts()]
    sources = [each["source"] for each in (described, *parts) if "source" in each]
    extras = {"source": "+".join(sources), "parts": parts}
    return described | {name: value for name, value in extras.items() if value}


def split_setting(text: str) -> tuple[str, dict[str, str]]:
    return split_parameters(text, registered_methods())


DENSE = Setting(Dense())
