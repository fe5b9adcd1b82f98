"""Finds methods by name: those of this folder, of installed packages, and in a user's own file."""

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods.base import Method
from kv_lm_eval.plugins import checked_class, users_class

_BASES = "kv_lm_eval.methods.Eviction, Compressor or Quantiser"


@cache
def registered_methods() -> dict[str, type[Method]]:
    """Every class in this folder that gives itself a name, and the entry points of kv_lm_eval.methods."""
    found = {
        entry.name.lower(): checked_class(entry.load(), entry.value, Method, _BASES)
        for entry in entry_points(group=__package__)
    }
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for value in vars(importlib.import_module(f"{__package__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Method) and "name" in vars(value):
                if found.get(value.name, value) is not value:
                    raise UsageError(f"{value.name} is a built-in method. Give its entry point another name.")
                found[value.name] = value
    return dict(sorted(found.items()))


def method_class(name: object) -> type[Method]:
    """`name` is a method's name, or `module:Class`."""
    if ":" in str(name):
        return users_class(str(name).strip(), Method, _BASES)
    methods = registered_methods()
    every = methods | {other: method for method in methods.values() for other in vars(method).get("other_names", ())}
    if (key := str(name).strip().lower()) not in every:
        raise unknown_name("method", name, methods)
    return every[key]
