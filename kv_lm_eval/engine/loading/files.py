"""Finds a checkpoint's files, and says why they do not load."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from huggingface_hub.errors import LocalEntryNotFoundError, StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import cached_file, find_adapter_config_file

from kv_lm_eval.errors import UsageError
from kv_lm_eval.source import Source

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def check_name(name: str) -> None:
    if not Path(name).is_dir() and (name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1):
        raise UsageError(f"The model {name} is neither a folder nor a hub id.")


@contextmanager
def naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except UnpicklingError as error:
        raise UsageError(
            f"Could not load {name}: its .bin file is damaged, or holds more than weights, and so could run code."
        ) from error
    except (ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        reason = " ".join(str(error).strip().partition("\n\n")[0].split())
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which runs only with --trust_remote_code (trust_remote_code=True)."
        raise UsageError(f"Could not load {name}: {reason}") from error
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise UsageError(f"Could not load {name}: its weights have other shapes than its config says.") from error


def optional_file(name: str, file: str, **hub_options: Any) -> str | None:
    try:
        return cached_file(name, file, **hub_options)
    except OSError:
        return None


def adapter_base(source: Source) -> Source | None:
    """None unless it is a PEFT adapter without a base model's weights beside it."""
    adapter = find_adapter_config_file(source.name, revision=source.revision)
    if adapter is None or any(any(Path(source.name).glob(pattern)) for pattern in _WEIGHT_FILES):
        return None
    settings = json.loads(Path(adapter).read_bytes())
    base = settings.get("base_model_name_or_path")
    if not base:
        raise UsageError(f"{adapter} names no base model in base_model_name_or_path.")
    check_name(base)
    return replace(source, name=base, revision=None if Path(base).is_dir() else settings.get("revision"))


def home_of(source: Source, file: str) -> Source:
    """A PEFT adapter that lacks the file takes its base model's."""
    check_name(source.name)
    try:
        if cached_file(source.name, file, revision=source.revision):
            return source
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):  # no network; each further file would wait again
            raise
    return adapter_base(source) or source


def config_file(source: Source) -> str:
    check_name(source.name)
    with naming_failures(source.name):
        adapter = find_adapter_config_file(source.name, revision=source.revision)
        return adapter or cached_file(source.name, "config.json", revision=source.revision)
