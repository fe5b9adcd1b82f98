"""The model behind a compressor. Each part loads when it is first needed, so saved scores need no weights."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kv_lm_eval.errors import UnsupportedModelError
from kv_lm_eval.prompt.context import encode
from kv_lm_eval.source import Source, SourceLike

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine
    from kv_lm_eval.engine.reading import Reduce
    from kv_lm_eval.passages import Passage, Reading


class CompressorModel:
    def __init__(
        self,
        model: "SourceLike | Engine",
        device: str | None = None,
        dtype: str | None = None,
        *,
        backend: str = "auto",
        fuse: bool | None = None,
    ) -> None:
        """All but `model` are the engine's options, for a model that is not loaded yet."""
        self.device, self.dtype, self._backend, self._fuse = device, dtype, backend, fuse
        self._given = None if isinstance(model, Source | str | os.PathLike) else model
        if isinstance(model, Source | str | os.PathLike):
            self.source = Source.of(model)
        else:
            self.source = Source(model.model.name_or_path)
            self.engine, self.config, self.tokenizer = model, model.model.config, model.tokenizer
        self.name = self.source.name

    @cached_property
    def config(self) -> Any:
        from kv_lm_eval.engine.loading import load_config

        return load_config(self.source)

    @cached_property
    def tokenizer(self) -> Any:
        from kv_lm_eval.engine.loading import load_tokenizer

        return load_tokenizer(self.source)

    @cached_property
    def checkpoint(self) -> str | None:
        """Stands for the weights, the config and the options for loading them."""
        from kv_lm_eval.engine.fingerprint import checkpoint_identity, loaded_checkpoint_identity

        if self._given is not None:
            return loaded_checkpoint_identity(self._given.model, self._given.tokenizer)
        return checkpoint_identity(self.source)

    @cached_property
    def weights_identity(self) -> str | None:
        """Of the saved weights alone."""
        from kv_lm_eval.engine.fingerprint import weights_identity

        return weights_identity(self.source)

    @cached_property
    def tokenizer_identity(self) -> str:
        from kv_lm_eval.engine.fingerprint import tokenizer_identity

        return tokenizer_identity(self.tokenizer)["tokenizer"]

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForTokenClassification") for name in self.config.architectures or ())

    @cached_property
    def engine(self) -> "Engine":
        from kv_lm_eval.engine import Engine

        if self.is_classifier:
            raise UnsupportedModelError(f"{self.name} is a token classifier, which only llmlingua-2 can use.")
        return Engine(
            self.source, self.tokenizer, device=self.device, dtype=self.dtype, backend=self._backend, fuse=self._fuse
        )

    @cached_property
    def classifier(self) -> Any:
        from transformers import AutoModelForTokenClassification

        from kv_lm_eval.engine.loading import load_model

        return load_model(self.source, self.device, self.dtype, AutoModelForTokenClassification)

    @cached_property
    def bos(self) -> list[int]:
        """Empty if the model starts its texts without one."""
        return [token for token in self.tokenizer.encode("a")[:1] if token == self.tokenizer.bos_token_id]

    @property
    def layers(self) -> int:
        return len(self.engine.anatomy.layers)

    @property
    def room(self) -> int:
        from kv_lm_eval.engine.reading import position_room

        return position_room(self.engine)

    def encode(self, text: str) -> list[int]:
        return encode(self.tokenizer, text)["input_ids"]

    def read(
        self, passages: "Sequence[Passage]", reduce: "Reduce | None" = None, layers: int | None = None
    ) -> "Iterator[Reading]":
        from kv_lm_eval.engine.reading import read

        return read(self.engine, passages, reduce, layers)
