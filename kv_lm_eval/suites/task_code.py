"""The code that an lm-eval task calls, as part of its results' keys."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from inspect import isclass, isfunction, ismethod
from typing import Any

from kv_lm_eval.plugins import code_digest


def _definitions(value: Any) -> Iterator[Any]:
    """The functions and classes behind the callables of a config, however deep they lie."""
    if isfunction(value) or isclass(value):
        yield value
    elif isinstance(value, partial):
        yield from _definitions([value.func, value.args, value.keywords])
    elif ismethod(value):
        yield value.__func__
    elif callable(value):
        yield type(value)
    elif is_dataclass(value):
        yield from _definitions(vars(value))
    elif isinstance(value, Mapping):
        yield from _definitions(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _definitions(item)


def task_code_digests(task: Any) -> list[str]:
    """Of the modules of its `!function` entries and its class, with the local modules that they import.

    Call it as soon as the task is loaded. lm-eval's own core counts by its version.
    """
    definitions = [*_definitions(task.config), type(task)]
    return sorted({code_digest(each) for each in definitions if not each.__module__.startswith("lm_eval.api.")})
