"""Finds methods by name: those of this folder, of installed packages, and in a user's own file."""

import hashlib
import importlib
import inspect
import pkgutil
import sys
from dataclasses import MISSING, fields
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.methods.base import Method


@cache
def registered_methods() -> dict[str, type[Method]]:
    """Every class in this folder that gives itself a name, and the entry points of kv_lm_eval.methods."""
    found = {entry.name.lower(): _checked(entry.load(), entry.value) for entry in entry_points(group=__package__)}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for value in vars(importlib.import_module(f"{__package__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Method) and "name" in vars(value):
                found[value.name] = value
    return dict(sorted(found.items()))


def _checked(value: object, path: str) -> type[Method]:
    if not (isinstance(value, type) and issubclass(value, Method)):
        raise UsageError(f"{path} is not a method. Extend kv_lm_eval.methods.Eviction or Compressor.")
    if inspect.isabstract(value):
        raise UsageError(f"{path} lacks {', '.join(sorted(vars(value)['__abstractmethods__']))}.")
    if inspect.get_annotations(value) and "__dataclass_fields__" not in vars(value):
        raise UsageError(f"{path} has parameters, so it needs @dataclass(frozen=True, kw_only=True).")
    if required := [each.name for each in fields(value) if each.default is each.default_factory is MISSING]:
        raise UsageError(f"{path} needs a default for {', '.join(required)}.")
    return value


@cache
def _users_class(path: str) -> type[Method]:
    """The current folder is searched too, which an installed command does not do by itself."""
    module, _, name = path.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise UsageError(f"Cannot read {path!r} as a method. Write module:Class, for a file module.py in this folder.")
    sys.path.append(str(Path.cwd()))
    try:
        importlib.invalidate_caches()
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"{path}: there is no module {module} here or among the installed packages.") from None
    finally:
        sys.path.pop()
    if not hasattr(loaded, name):
        raise UsageError(f"{path}: the module {module} has no {name}.")
    return _checked(getattr(loaded, name), path)


def method_class(name: object) -> type[Method]:
    """`name` is a method's name, or `module:Class`."""
    if ":" in str(name):
        return _users_class(str(name).strip())
    methods = registered_methods()
    every = methods | {other: method for method in methods.values() for other in vars(method).get("other_names", ())}
    if (key := str(name).strip().lower()) not in every:
        raise unknown_name("method", name, methods)
    return every[key]


@cache
def source_digest(kind: type) -> str | None:
    """Of the files that define a method from outside this package, so that an edit never meets stored results."""
    outside = [
        base for base in kind.__mro__ if issubclass(base, Method) and not base.__module__.startswith("kv_lm_eval.")
    ]
    files = (getattr(sys.modules[base.__module__], "__file__", None) for base in outside)
    return (
        hashlib.sha256(b"".join(Path(file).read_bytes() for file in files if file)).hexdigest()[:8] if outside else None
    )
