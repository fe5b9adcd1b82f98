"""Names a checkpoint, and says how it is loaded. Importing it loads nothing heavy."""

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.validation import PositiveInt, converted


@dataclass(frozen=True)
class Source:
    """A hub id or a folder, of a model or an adapter.

    `revision` is a branch, tag or commit on the hub. `config` replaces entries of config.json, and its keys may be
    dotted, as in `rope_scaling.factor`. `position_limit` replaces the limit that follows from the config.
    `chat_template` is a file or a template's text. `trust_remote_code` runs the checkpoint's own code, and
    `hub_kernels` lets transformers download kernels, so that MXFP4 and FP8 weights stay packed.
    """

    name: str
    _: KW_ONLY
    revision: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    position_limit: int | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False
    hub_kernels: bool = False

    def __post_init__(self) -> None:
        checked = {
            "name": converted("name", self.name, str),
            "revision": converted("revision", self.revision, str | None),
            "config": nested(converted("config", self.config or {}, Mapping)),
            "position_limit": converted("position_limit", self.position_limit, PositiveInt | None),
            "chat_template": None if self.chat_template is None else template_text(self.chat_template),
            "trust_remote_code": converted("trust_remote_code", self.trust_remote_code, bool),
            "hub_kernels": converted("hub_kernels", self.hub_kernels, bool),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.revision is not None and Path(self.name).is_dir():
            raise UsageError(f"{self.name} is a folder, which has no revision {self.revision}.")

    @classmethod
    def of(cls, source: "SourceLike") -> "Source":
        return source if isinstance(source, Source) else cls(os.fspath(source))

    @property
    def departures(self) -> dict[str, Any]:
        """What was asked for beyond the name. The chat template is left out, as it shows in the tokenizer."""
        names = ("revision", "config", "position_limit", "trust_remote_code", "hub_kernels")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


SourceLike = Source | str | os.PathLike[str]


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def template_text(given: str | os.PathLike[str]) -> str:
    """A template's text as it is, or that of a file. A JSON file holds it under `chat_template`."""
    given = converted("chat_template", given, str)
    if is_template(given):
        return given
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
        if given.endswith(".json"):
            text = json.loads(text)["chat_template"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"The chat template {given!r} is neither Jinja text nor a file with one: {error}") from None
    if not (isinstance(text, str) and is_template(text)):
        raise UsageError(f"{given} holds no Jinja template.")
    return text


def nested(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turns {"a.b": 1} into {"a": {"b": 1}}."""
    result: dict[str, Any] = {}
    for key, value in entries.items():
        first, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        result = merged(result, {first: nested(value) if isinstance(value, Mapping) else value})
    return result


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """`new` over `old`, at every depth."""
    result = dict(old)
    for key, value in new.items():
        both_nest = isinstance(value, Mapping) and isinstance(old.get(key), Mapping)
        result[key] = merged(old[key], value) if both_nest else value
    return result


def config_value(text: str) -> Any:
    """JSON, with true, false and none in any case. Anything else is a string."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def parse_config(text: str) -> dict[str, Any]:
    """From a JSON object, or from key=value pairs with commas between them."""
    if text.lstrip().startswith("{"):
        entries = config_value(text)
        if not isinstance(entries, dict):
            raise UsageError(f"The config {text!r} is not valid JSON.")
        return nested(entries)
    entries = {}
    for pair in text.split(","):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise UsageError(f"The config {text!r} should be a JSON object, or pairs such as rope_theta=1e6.")
        entries[key] = config_value(value)
    return nested(entries)
