"""Methods as users write them: `name:key=value`, or `module:Class` for one of their own."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Container
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError


def spelling(value: Any) -> str:
    """A parameter's value as a user types it."""
    if isinstance(value, tuple):
        return "+".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def split_parameters(text: str, known: Container[str]) -> tuple[str, dict[str, str]]:
    method, *parts = text.split(":")
    if parts and parts[0].strip().isidentifier() and method.strip().lower() not in known:
        method = f"{method}:{parts.pop(0)}"  # module:Class
    parameters: dict[str, str] = {}
    for part in parts:
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals or name in parameters:
            raise UsageError(f"Cannot read {part!r} in {text!r}. Write each parameter once, as in snapkv:kernel=5.")
        parameters[name] = value
    return method, parameters


def checked_class(value: Any, path: str, root: type, bases: str) -> Any:
    """`bases` names the classes that a method of this `root` extends."""
    if not (isinstance(value, type) and issubclass(value, root)):
        raise UsageError(f"{path} is not a method. Extend {bases}.")
    if inspect.isabstract(value):
        raise UsageError(f"{path} lacks {', '.join(sorted(vars(value)['__abstractmethods__']))}.")
    if inspect.get_annotations(value) and "__dataclass_fields__" not in vars(value):
        raise UsageError(f"{path} has parameters, so it needs @dataclass(frozen=True, kw_only=True).")
    kind: Any = value
    if required := [each.name for each in fields(kind) if each.default is each.default_factory is MISSING]:
        raise UsageError(f"{path} needs a default for {', '.join(required)}.")
    return value


@cache
def users_class(path: str, root: type, bases: str) -> Any:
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
    return checked_class(getattr(loaded, name), path, root, bases)


@cache
def source_digest(kind: type, root: type) -> str | None:
    """Of the files that define a method from outside this package, so that an edit never meets stored results."""
    outside = [
        base for base in kind.__mro__ if issubclass(base, root) and not base.__module__.startswith("kv_lm_eval.")
    ]
    files = (getattr(sys.modules[base.__module__], "__file__", None) for base in outside)
    return (
        hashlib.sha256(b"".join(Path(file).read_bytes() for file in files if file)).hexdigest()[:8] if outside else None
    )
