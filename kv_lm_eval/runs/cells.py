"""A CSV cell has no type of its own. It stays text unless its field must be a number, a list or an object."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any, get_origin


class Cell(str):
    """Text from a CSV file that no schema has claimed yet."""


def _list_in(text: str) -> list[Any] | None:
    """Written as JSON, or exactly as Python prints it. NumPy's ['a' 'b'] would parse as ['ab'], and is no list here."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = ast.literal_eval(text)
        if isinstance(value, list) and repr(value) == text:
            return value
    return None


def cell_value(cell: Cell, kind: Any) -> Any:
    """The cell as a value of this kind. Raises ValueError, with the cause, where it could be misread."""
    text = str(cell)
    bare = text.strip()
    if get_origin(kind) is list or isinstance([], kind):
        if bare.startswith("[") and (values := _list_in(bare)) is not None:
            return values
        is_bracketed = bare.startswith("[") and bare.endswith("]")
        if get_origin(kind) is list or is_bracketed:
            raise ValueError(f'should be a list, written as in ["one", "two"], not {text[:40]!r}')
    if isinstance(text, kind):
        return text
    if not bare:
        return None
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", bare):
        raise ValueError(f"is {bare}, which may be {bare.replace('.', '')}. Write that, or {bare}0 for the fraction")
    with suppress(ValueError, RecursionError):
        return json.loads(bare)
    return text
