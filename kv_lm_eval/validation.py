"""Checks and converts parameters by their annotations, so that "8" from a command line becomes 8."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from kv_lm_eval.errors import UsageError


@dataclass(frozen=True)
class Bound:
    holds: Callable[[Any], bool]
    wording: str


NonNegativeInt = Annotated[int, Bound(lambda number: number >= 0, "at least 0")]
PositiveInt = Annotated[int, Bound(lambda number: number >= 1, "at least 1")]
PositiveFloat = Annotated[float, Bound(lambda number: number > 0, "above 0")]
KeptShare = Annotated[float, Bound(lambda share: 0 < share <= 1, "above 0 and at most 1: it is the share that is kept")]
Share = Annotated[float, Bound(lambda number: 0 <= number <= 1, "from 0 to 1")]


def converted(name: str, value: Any, hint: Any) -> Any:
    def require(holds: bool, wording: str) -> None:
        if not holds:
            raise UsageError(f"Invalid {name}={value!r}: it should be {wording}.")

    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):  # X | None
        return None if value is None else converted(name, value, arguments[0])
    if origin is Annotated:
        value = converted(name, value, arguments[0])
        require(arguments[1].holds(value), arguments[1].wording)
    elif origin is Literal:
        spelled = {str(choice): choice for choice in arguments}
        require(str(value) in spelled, " or ".join(spelled))
        return spelled[str(value)]
    elif origin is tuple:  # one item stands for a list of one
        if arguments[0] is not str and (value is None or isinstance(value, str)):  # as in 0+1, or none
            value = [] if str(value).strip().lower() in ("", "none") else str(value).split("+")
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(converted(name, item, arguments[0]) for item in items)
    elif hint is str and isinstance(value, int | float | PathLike):  # lm-eval reads bias=0 as a number
        return str(value)
    elif hint is Path:
        require(isinstance(value, str | PathLike), "a path")
        return Path(value)
    elif hint is bool:
        require(str(value).lower() in ("true", "false"), "true or false")
        return str(value).lower() == "true"
    elif hint in (int, float):
        number = _number(value)
        require(math.isfinite(number), "a number")
        require(hint is float or number.is_integer(), "a whole number")
        return value if type(value) is hint else hint(number)
    elif origin is not None or hint is Any:
        raise UsageError(f"{name} cannot be a {hint}. Make it an int, float, bool, str, Path, Literal or tuple.")
    else:
        require(isinstance(value, hint), f"a {hint.__name__}")
    return value


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


_hints: Callable[[type], dict[str, Any]] = cache(lambda owner: get_type_hints(owner, include_extras=True))


def convert_fields(instance: Any) -> None:
    for field in fields(instance):
        if field.init:
            value = converted(field.name, getattr(instance, field.name), _hints(type(instance))[field.name])
            object.__setattr__(instance, field.name, value)
