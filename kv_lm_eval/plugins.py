"""Methods as users write them: `name:key=value`, or `module:Class` for one of their own."""

import hashlib
import importlib
import inspect
import sys
from abc import ABC
from collections.abc import Container
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Generic

from kv_lm_eval.errors import UsageError
from kv_lm_eval.loaded_code import local_modules, module_facts, namespace_of
from kv_lm_eval.named_files import NamedFile
from kv_lm_eval.validation import convert_fields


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
    kind: Any = value
    for base in _users_classes(kind):
        parameters = [hint for hint in inspect.get_annotations(base).values() if "ClassVar" not in str(hint)]
        if parameters and issubclass(base, Pluggable) and "__dataclass_fields__" not in vars(base):
            raise UsageError(f"{base.__name__} has parameters, so it needs @dataclass(frozen=True, kw_only=True).")
    if taken := [each.name for each in fields(kind) if each.name in kind.reserved_names]:
        raise UsageError(f"{path} cannot have a parameter called {taken[0]}: settings use that name. Rename it.")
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


def is_built_in(defined: Any) -> bool:
    """Whether a class or function is this package's."""
    return str(defined.__module__).startswith("kv_lm_eval.")


def code_digest(defined: Any) -> str:
    """Of a user's module, or the one that defines a function or class, and of the local modules that it imports.

    Each file counts as it was at the first call after its import, so call this soon after loading. Where the files lie
    does not matter.
    """
    facts = sorted(module_facts(namespace, defined) for namespace in local_modules(namespace_of(defined)))
    return _short_digest(facts)


def _short_digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_built_in(base) and base not in (object, ABC, Generic)]


def _code_of(kind: type) -> list[str]:
    """The digests of a class's module, and of any other module that one of its methods comes from."""
    borrowed = [
        member for member in vars(kind).values() if inspect.isfunction(member) and member.__module__ != kind.__module__
    ]
    return [code_digest(each) for each in (kind, *borrowed) if not is_built_in(each)]


@dataclass(frozen=True, kw_only=True)
class Pluggable:
    """What KV and prompt methods share: fields are parameters, and a user's class counts by its code and files."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it with any fix that changes results, so that stored ones are not reused
    reserved_names: ClassVar[tuple[str, ...]] = ("method", "method_version", "source")  # no parameter has them

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in _users_classes(cls):
            _code_of(base)  # reads the files now, before they can be edited

    def __post_init__(self) -> None:
        checked_class(type(self), self.shown_name(), Pluggable, "a method")
        try:
            convert_fields(self)
        except UsageError as error:
            raise error if is_built_in(type(self)) else UsageError(f"{self.shown_name()}: {error}") from None
        object.__setattr__(self, "_named_files", self._find_files())

    @classmethod
    def shown_name(cls) -> str:
        """A user's class never passes for the method it extends."""
        return vars(cls).get("name") or cls.__name__

    def _users_parameters(self) -> dict[str, Any]:
        names = {name for base in _users_classes(type(self)) for name in inspect.get_annotations(base)}
        counted = [each.name for each in fields(self) if each.name in names and each.init and each.compare]
        return {name: getattr(self, name) for name in counted}

    def _find_files(self) -> dict[object, NamedFile]:
        files = {}
        for value in self._users_parameters().values():
            for item in value if isinstance(value, tuple) else [value]:
                if file := NamedFile.of(item):
                    files[item] = file
        return files

    @property
    def named_files(self) -> dict[object, NamedFile]:
        """By the value that names each."""
        if "_named_files" not in vars(self):
            raise UsageError(f"{self.shown_name()}.__post_init__ must call super().__post_init__().")
        return vars(self)["_named_files"]

    def refuse_changed_files(self) -> None:
        for file in self.named_files.values():
            if file.changed:
                raise UsageError(
                    f"{file.path} has changed since {self.shown_name()} was given it. Start again. If the method only "
                    "writes there, declare the parameter with field(compare=False)."
                )

    def users_identity(self) -> dict[str, Any]:
        """The parameters that a user's class adds, with files by their contents, and `source`: its code and files.

        It is empty for a built-in method, which counts by its `version`.
        """
        if not (classes := _users_classes(type(self))):
            return {}
        files = {value: file.describe() for value, file in self.named_files.items()}

        def described(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(described, value))
            return files.get(value, str(value)) if isinstance(value, str | Path) else value

        plain = int | float | str | Path | tuple
        own = {name: described(value) for name, value in self._users_parameters().items() if isinstance(value, plain)}
        return own | {"source": _short_digest([*map(_code_of, classes), *files.values()])}
