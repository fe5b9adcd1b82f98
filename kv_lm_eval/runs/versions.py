"""Finds stored settings that today's methods would not reproduce.

The methods' own classes need torch, which reports do without. So their versions stand here too, and a test keeps the
two alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kv_lm_eval.runs.study import Experiment

VERSIONS = {  # of the built-in methods that are past their first
    "kv": {"adakv": 2, "cam": 2, "keepkv": 2},
    "prompt": {"llmlingua": 2, "longllmlingua": 2},
}
NEW_NAMES = {"kv": {"pyramidinfer": "simcalkv_pyramidinfer"}, "prompt": {}}


class _Stored(NamedTuple):
    kind: str  # "kv" or "prompt"
    name: str
    version: int
    built_in: bool


@dataclass(frozen=True)
class Superseded:
    name: str
    version: int
    successor: str

    def __str__(self) -> str:
        return f"{self.name} version {self.version}, now {self.successor}"


def _with_parts(kind: str, described: Mapping[str, Any]) -> Iterator[_Stored]:
    parts = described.get("parts", [])
    if "method_version" in described:  # other people's prediction files have none
        # A method's `source` covers its parts, so a built-in one that wraps a user's has one too.
        built_in = not described.get("source") or any(part.get("source") for part in parts)
        yield _Stored(kind, described["method"], described["method_version"], built_in)
    for part in parts:
        yield from _with_parts(kind, part)


def _methods(experiment: Experiment) -> Iterator[_Stored]:
    yield from _with_parts("prompt", experiment.compression.get("made_with", {}).get("method", {}))
    yield from _with_parts("kv", experiment.setting)
    yield from _with_parts("kv", experiment.setting.get("quantize") or {})


def superseded_methods(experiments: Sequence[Experiment]) -> dict[str, list[Superseded]]:
    """By experiment name. A report runs no user's code, so a user's method is held against its newest stored row."""
    newest: dict[tuple[str, str, bool], int] = {}
    for experiment in experiments:
        for kind, name, version, built_in in _methods(experiment):
            known = newest.get((kind, name, built_in), VERSIONS[kind].get(name, 1) if built_in else version)
            newest[kind, name, built_in] = max(known, version)

    found: dict[str, list[Superseded]] = {}
    for experiment in experiments:
        found[experiment.name] = own = []
        for kind, name, version, built_in in _methods(experiment):
            if built_in and name in NEW_NAMES[kind]:
                own.append(Superseded(name, version, NEW_NAMES[kind][name]))
            elif version < newest[kind, name, built_in]:
                own.append(Superseded(name, version, f"version {newest[kind, name, built_in]}"))
    return found
