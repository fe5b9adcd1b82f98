"""Loads a model as lm-eval's `hf` does, with the engine's mends to that, and starts the engine on it."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.engine import Engine
from kv_lm_eval.engine.loading import default_device, default_dtype
from kv_lm_eval.engine.loading.adapters import Adapter
from kv_lm_eval.engine.loading.configs import overridden
from kv_lm_eval.engine.loading.files import naming_failures
from kv_lm_eval.engine.loading.hub_kernels import avoid_hub_kernels, only_the_checkpoint
from kv_lm_eval.engine.loading.models import language_model_class
from kv_lm_eval.engine.loading.saved_weights import Loading, Place
from kv_lm_eval.engine.loading.tokenizers import read_tokenizer, with_chat_template
from kv_lm_eval.engine.positions import position_limit
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.harness.arguments import split_arguments
from kv_lm_eval.methods import DENSE
from kv_lm_eval.source import Source

_HUB_OPTIONS = ("revision", "cache_dir", "force_download", "local_files_only", "token")
# With these, other files than the usual ones are read, so the weights are hashed as they are in memory.
_OTHER_FILES = ("delta", "autogptq", "gptqmodel", "gguf_file", "variant")
logger = logging.getLogger(f"lm_eval.{__name__}")  # lm-eval shows the log of its own tree only


class LoadedLM(HFLM):
    AUTO_MODEL_CLASS: Any
    engine: Engine | None
    max_batch_size: int | None

    def __init__(self, pretrained: Any, method: object, arguments: Mapping[str, Any]) -> None:
        given = split_arguments(method, arguments)
        self.setting, self._quantization, options = given.setting, given.quantization, given.hf
        if pretrained is None:
            pretrained = DEFAULT_MODEL
            logger.warning("No model given with pretrained=, so %s runs.", DEFAULT_MODEL)
        if isinstance(pretrained, os.PathLike):
            pretrained = os.fspath(pretrained)
        name = pretrained if isinstance(pretrained, str) else pretrained.name_or_path
        self._source = Source(name, trust_remote_code=bool(options.get("trust_remote_code")), **given.source)
        if not isinstance(pretrained, str) and (
            self._source.config or self._source.position_limit or given.quantization
        ):
            raise UsageError("Config overrides and quantisation apply only to a model that is given by name.")
        options["revision"] = str(options.get("revision") or "main")  # lm-eval reads one of digits as a number
        self._hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        peft = options.pop("peft", None)
        if peft and (options.get("delta") or not isinstance(pretrained, str)):
            raise UsageError("peft goes with a model that is given by name, and not with delta.")
        options.setdefault("device", default_device())
        options.setdefault("dtype", default_dtype(str(options["device"])))
        options.setdefault("max_batch_size", None)
        options.setdefault("use_kernels", False)
        self._hub_kernels = bool(self._source.hub_kernels or options["use_kernels"])
        with naming_failures(name), only_the_checkpoint(self._hub_kernels):
            # HFLM would size an adapter's vocabulary by the tokenizer, and then tie weights that the adapter parts.
            self._adapter = Adapter(os.fspath(peft), **self._hub_options) if peft else None
            self._loading: Loading | None = None
            super().__init__(pretrained, **options)
            if self._adapter:
                self._model: Any = self._adapter.put_on(self._model).eval()
                self.peft = peft
            if self._loading:
                self._loading.finish(self.model)
        self._max_length = options.get("max_length") or position_limit(self.model.config)
        if hasattr(self, "accelerator"):  # HFLM shares out work only among several GPUs, and by each machine's own rank
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        self.engine = self._start_engine(given.engine)
        if self.engine is not None:
            [self.setting] = self.engine.resolve_settings([self.setting])
        logger.info("Running %s in %s.", self.setting, self.model.dtype)

    @property
    def tokenizer_name(self) -> str:
        """lm-eval's cache of prompts goes by this name."""
        if self._source.chat_template is None:
            return super().tokenizer_name
        return f"{super().tokenizer_name}__{hashlib.sha256(self._source.chat_template.encode()).hexdigest()[:16]}"

    def _place(self, subfolder: str | None, gguf_file: str | None) -> dict[str, Any]:
        """Where the checkpoint's files are, as `from_pretrained` takes it."""
        return self._hub_options | {"subfolder": subfolder or ""} | ({"gguf_file": gguf_file} if gguf_file else {})

    def _get_config(self, pretrained: str, *, gguf_file: str | None = None, subfolder: str = "", **_: Any) -> None:
        place = self._place(subfolder, gguf_file)
        config = AutoConfig.from_pretrained(pretrained, trust_remote_code=self._source.trust_remote_code, **place)
        self._config = overridden(config, self._source, **place)
        if not self._hub_kernels:
            avoid_hub_kernels(self._config)

    def _create_tokenizer(
        self,
        pretrained: Any,
        tokenizer: Any,
        *,
        gguf_file: str | None = None,
        add_bos_token: bool | None = None,
        subfolder: str | None = "",
        **_: Any,
    ) -> None:
        if tokenizer is None or isinstance(tokenizer, str):
            source = replace(self._source, name=tokenizer or self._source.name)
            place = self._place(subfolder, None if tokenizer else gguf_file)
            self.tokenizer = read_tokenizer(source, add_bos_token, **place)
        else:
            self.tokenizer = with_chat_template(tokenizer, self._source.chat_template)

    def _create_model(self, pretrained: str, **options: Any) -> None:
        if self.AUTO_MODEL_CLASS is AutoModelForCausalLM:
            self.AUTO_MODEL_CLASS = language_model_class(self.config, self._adapter)
        if self._quantization.get("load_in_4bit") or self._quantization.get("load_in_8bit"):
            options["quantization_config"] = BitsAndBytesConfig(**self._quantization)
        if options.get("autogptq") or options.get("gptqmodel"):  # these loaders read the config themselves
            if self._source.config or self._source.position_limit:
                raise UsageError("autogptq and gptqmodel take no config overrides. The checkpoint loads without them.")
            del options["use_kernels"]
        else:
            options["config"] = self.config
        if not any(options.get(name) for name in _OTHER_FILES) and options.get("use_safetensors") is not False:
            adapter = Place(self._adapter.name, self._hub_options) if self._adapter else None
            self._loading = Loading(Place(pretrained, self._place(options.get("subfolder"), None)), adapter)
        super()._create_model(pretrained, **options)

    def _start_engine(self, choices: Mapping[str, Any]) -> Engine | None:
        try:
            return Engine(
                self.model,
                self.tokenizer,
                autocast=self.mixed_precision_dtype,
                max_length=self.max_length,
                max_rows=self.max_batch_size,
                **choices,
            )
        except UnsupportedModelError as error:
            if self.setting != DENSE:
                raise
            logger.warning("%s method=dense runs it through lm-eval's own hf code.", error)
            self.max_batch_size = self.max_batch_size or 64
            return None
