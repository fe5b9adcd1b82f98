"""Loads a model as lm-eval's `hf` does, and starts the engine on it."""

import logging
from collections.abc import Mapping
from typing import Any

from lm_eval.models.huggingface import HFLM

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.engine import Engine
from kv_lm_eval.engine.loading import default_device, default_dtype
from kv_lm_eval.errors import UnsupportedModelError
from kv_lm_eval.harness.arguments import split_arguments
from kv_lm_eval.methods import DENSE

logger = logging.getLogger(f"lm_eval.{__name__}")  # lm-eval shows the log of its own tree only


class LoadedLM(HFLM):
    engine: Engine | None
    max_batch_size: int | None

    def __init__(self, pretrained: Any, method: object, arguments: Mapping[str, Any]) -> None:
        self.setting, options = split_arguments(method, arguments)
        if pretrained is None:
            pretrained = DEFAULT_MODEL
            logger.warning("No model given with pretrained=, so %s runs.", DEFAULT_MODEL)
        options.setdefault("device", default_device())
        options.setdefault("dtype", default_dtype(str(options["device"])))
        options.setdefault("max_batch_size", None)
        super().__init__(pretrained, **options)
        if hasattr(self, "accelerator"):  # HFLM shares out work only among several GPUs, and by each machine's own rank
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        self.engine = self._start_engine()
        if self.engine is not None:
            [self.setting] = self.engine.resolve_settings([self.setting])
        logger.info("Running %s in %s.", self.setting, self.model.dtype)

    def _start_engine(self) -> Engine | None:
        try:
            return Engine(
                self.model,
                self.tokenizer,
                autocast=self.mixed_precision_dtype,
                max_length=self.max_length,
                max_rows=self.max_batch_size,
            )
        except UnsupportedModelError as error:
            self._leave_to_hf(error)
            return None

    def _leave_to_hf(self, error: UnsupportedModelError) -> None:
        if self.setting != DENSE:
            raise error
        logger.warning("%s method=dense runs it through lm-eval's own hf code.", error)
        self.engine, self.max_batch_size = None, self.max_batch_size or 64
