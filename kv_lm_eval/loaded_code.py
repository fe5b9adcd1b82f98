"""A user's code as this process runs it, which a later edit of its files does not change.

A module's file is read when the module is first seen. Functions that the file does not hold, such as a notebook's or
those of a file that was saved since its import, count by their bytecode.
"""

import ast
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

Namespace = dict[str, Any]  # a module's globals
_LIBRARIES = ("kv_lm_eval", "lm_eval", "torch", "transformers")  # never a user's own, even in a checkout


@dataclass(frozen=True)
class _Source:
    sha256: str
    imports: tuple[tuple[int, str], ...]  # (leading dots, name), those within functions too
    code: frozenset[CodeType]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=256)
def _parsed(text: bytes) -> _Source:
    sha256 = hashlib.sha256(text).hexdigest()
    try:
        tree = ast.parse(text)
        code = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # a compiled extension, or a file that is being edited
        return _Source(sha256, (), frozenset())
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):  # each name may be a submodule
            imports += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return _Source(sha256, tuple(imports), frozenset(_with_nested(code)))


_first_seen: dict[tuple[int, str], tuple[object, _Source]] = {}  # the loader is held, so that its id stays its own


def _source(namespace: Namespace) -> _Source:
    file, loader = namespace.get("__file__") or "", namespace.get("__loader__")  # each import has a new loader
    key = id(loader), file
    if key in _first_seen:
        return _first_seen[key][1]
    source = _parsed(Path(file).read_bytes() if Path(file).is_file() else b"")
    if loader is not None:
        _first_seen[key] = loader, source
    return source


@cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _top_package(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _modules_along(name: str, folder: Path) -> Iterator[Namespace]:
    """Those of `a`, `a.b` and `a.b.c` that exist. One that is yet to be imported is only looked up."""
    parts, search = name.split("."), [*sys.path, str(folder)]
    if parts[0] in _LIBRARIES:
        return
    for end in range(1, len(parts) + 1):
        dotted = ".".join(parts[:end])
        if isinstance(module := sys.modules.get(dotted), ModuleType):
            namespace = vars(module)
        elif spec := PathFinder.find_spec(parts[end - 1], search):
            inner = list(spec.submodule_search_locations or ())
            package = dotted if inner else dotted.rpartition(".")[0]
            namespace = {"__name__": dotted, "__file__": spec.origin, "__package__": package, "__path__": inner}
        else:
            return
        yield namespace
        search = list(namespace.get("__path__", ()))


def _imported(namespace: Namespace) -> Iterator[Namespace]:
    package = [part for part in (namespace.get("__package__") or "").split(".") if part]
    folder = Path(namespace.get("__file__") or "").parent
    for _ in package:  # up to the one that holds the top package
        folder = folder.parent
    for dots, name in _source(namespace).imports:
        parents = package[: len(package) - dots + 1] if dots else []
        yield from _modules_along(".".join([*parents, name]), folder)
    # A notebook has no file, and importlib needs no import statement. A package also holds what others imported of it.
    if "__path__" not in namespace:
        for value in list(namespace.values()):
            if issubclass(type(value), ModuleType | FunctionType | type):
                yield namespace_of(value)


def namespace_of(defined: Any) -> Namespace:
    """The globals of a module, or of the module that defines a function or class."""
    if isinstance(defined, ModuleType):
        return vars(defined)
    if isinstance(defined, FunctionType):  # its module may be missing from sys.modules
        return getattr(inspect.unwrap(defined), "__globals__", {})
    return getattr(sys.modules.get(defined.__module__), "__dict__", {})


def local_modules(root: Namespace) -> list[Namespace]:
    """The module and all that it imports, directly or not. Of installed packages, only its own is followed."""
    found = {root.get("__file__"): root}
    waiting = [root]
    while waiting:
        for namespace in _imported(waiting.pop()):
            file, package = namespace.get("__file__"), _top_package(namespace)
            if not file or file in found or package in _LIBRARIES:
                continue
            if package == _top_package(root) or not _is_installed(file):
                found[file] = namespace
                waiting.append(namespace)
    return list(found.values())


def _functions(values: Iterable[Any], module: str) -> Iterator[FunctionType]:
    """Those that the module defines, its classes' methods included."""
    for value in values:
        is_class = issubclass(type(value), type) and value.__module__ == module
        for member in list(vars(value).values()) if is_class else [value]:
            if type(member) in (staticmethod, classmethod, property):
                member = member.fget if type(member) is property else member.__func__
            function = inspect.unwrap(member) if type(member) is FunctionType else None
            if isinstance(function, FunctionType) and function.__module__ == module:
                yield function


def _plain(value: Any) -> str:
    """Code and constants, spelled alike in every process. Other objects count by their type."""
    if isinstance(value, CodeType):
        return _plain((value.co_name, value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple):
        return repr([_plain(item) for item in value])
    if isinstance(value, frozenset):
        return repr(sorted(_plain(item) for item in value))
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__


def module_facts(namespace: Namespace, also: object) -> list[str]:
    """All that tells this module's code from another version's. `also` may be a class that it does not name."""
    source = _source(namespace)
    facts = {f"{Path(namespace.get('__file__') or '').name} {source.sha256}"}
    for function in _functions([*namespace.values(), also], namespace.get("__name__", "")):
        code = function.__code__
        generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # by @dataclass
        if code not in source.code and not generated:
            named = tuple(namespace.get(name) for inner in _with_nested(code) for name in inner.co_names)
            facts.add(_plain((code, function.__defaults__, named)))
    return sorted(facts)
