"""Finds methods by name."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from kv_lm_eval.errors import unknown_name
from kv_lm_eval.methods.base import Method


@cache
def registered_methods() -> dict[str, type[Method]]:
    """Every class in this folder that gives itself a name."""
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for value in vars(importlib.import_module(f"{__package__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Method) and "name" in vars(value):
                found[value.name] = value
    return dict(sorted(found.items()))


def method_class(name: object) -> type[Method]:
    methods, key = registered_methods(), str(name).strip().lower()
    if key not in methods:
        raise unknown_name("method", name, methods)
    return methods[key]
