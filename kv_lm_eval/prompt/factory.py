"""Finds prompt methods by name."""

from dataclasses import fields
from importlib.metadata import entry_points
from typing import Any, ClassVar

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.plugins import checked_class, split_parameters, users_class
from kv_lm_eval.prompt import base, contrast, dac, ehpc, kvzip, llmlingua, llmlingua2, lrp
from kv_lm_eval.prompt.base import PromptMethod
from kv_lm_eval.prompt.compressor import PromptCompressor
from kv_lm_eval.prompt.model import CompressorModel

_BASES = "kv_lm_eval.prompt.Scorer"
_BUILT_IN = {
    kind.name: kind
    for module in (base, dac, ehpc, kvzip, contrast, lrp, llmlingua, llmlingua2)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, PromptMethod) and "name" in vars(kind)
}


class CompressorFactory:
    _registered: ClassVar[dict[str, type[PromptMethod]]] = {}

    @classmethod
    def register(cls, name: str, method: type[PromptMethod]) -> None:
        if name.lower() in _BUILT_IN:
            raise UsageError(f"{name} is a built-in method. Give yours another name.")
        cls._registered[name.lower()] = checked_class(method, name, base.Chunked, _BASES)

    @classmethod
    def methods(cls) -> dict[str, type[PromptMethod]]:
        """Ours, those of the entry-point group kv_lm_eval.prompt, and the registered ones."""
        for entry in entry_points(group=__package__):
            cls.register(entry.name, entry.load())
        return _BUILT_IN | cls._registered

    @classmethod
    def method(cls, text: str, shared: dict[str, Any] | None = None, **parameters: Any) -> PromptMethod:
        """From a name or `module:Class`, with any `:key=value`. Of `shared`, it takes the parameters that it has."""
        known = cls.methods() | {"dapc": contrast.RolloutContrast}
        name, inline = split_parameters(text, known)
        kind = users_class(name, base.Chunked, _BASES) if ":" in name else known.get(name.strip().lower())
        if kind is None:
            raise unknown_name("prompt method", name, known)
        names = [field.name for field in fields(kind)]
        for unknown in {*inline, *parameters} - set(names):
            raise unknown_name(f"{name} parameter", unknown, names)
        return kind(**{key: value for key, value in (shared or {}).items() if key in names} | parameters | inline)

    @classmethod
    def create(
        cls, name: str, model: Any = None, *, device: str | None = None, dtype: str | None = None, **parameters: Any
    ) -> PromptCompressor:
        """`model` is a hub id, a folder, a `Source`, an `Engine`, or a `CompressorModel` that compressors share."""
        method = cls.method(name, **parameters)
        if not isinstance(model, CompressorModel):
            model = CompressorModel(model or method.default_model, device, dtype)
        return PromptCompressor(method, model)
