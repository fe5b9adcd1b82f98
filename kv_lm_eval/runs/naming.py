"""Sorts a store's plans into studies, and names each study and its model. The first to come gets the plain name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from kv_lm_eval.runs.benchmark import Reference
from kv_lm_eval.runs.files import digest, file_name

Plan = Mapping[str, Any]
_HOW_IT_RAN = ("dtype", "device")  # parts of an identity that leave the model the same


@dataclass(frozen=True)
class NamedPlans:
    """The plans of one study, by key."""

    plans: Mapping[str, Plan]
    model: str
    mark: str  # tells the study from others of the same model; empty for the first
    protocol: Mapping[str, Any]  # as tables show it


def described_model(plan: Plan) -> dict[str, Any]:
    """Its identity, and where it came from. Before format 3, a plan had no `origin`: that was part of the identity."""
    return {**plan.get("origin", {}), **plan["study"]["model"]}


def _whole_sample(sample: Mapping[str, Any]) -> tuple[str, Reference]:
    return sample.get("original", sample["request"]), sample["reference"]


def _agree(plan: Plan, others: Iterable[Plan]) -> bool:
    """Plans of one task agree when they differ only in how many samples they took."""
    rivals = (other["samples"] for other in others if other["task"] == plan["task"])
    pairs = (pair for samples in rivals for pair in zip(plan["samples"], samples, strict=False))
    return all(_whole_sample(ours) == _whole_sample(theirs) for ours, theirs in pairs)


def _first(plans: Mapping[str, Plan]) -> Plan:
    return next(iter(plans.values()))


def _grouped(plans: Mapping[str, Plan]) -> list[dict[str, Plan]]:
    """Oldest first. The plans of one run stay together."""
    runs: dict[str, dict[str, Plan]] = {}
    for key, plan in sorted(plans.items(), key=lambda item: item[1]["created"]):
        runs.setdefault(plan["run"], {})[key] = plan
    groups: list[dict[str, Plan]] = []
    for run in runs.values():
        for group in groups:
            same_study = _first(group)["study"] == _first(run)["study"]
            if same_study and all(_agree(plan, group.values()) for plan in run.values()):
                group.update(run)
                break
        else:
            groups.append(run)
    return groups


class _ModelNames:
    """Throughout a store, a model keeps the name under which it first ran, and a name stands for one set of weights."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by the model's identity
        self._weights: dict[str, str] = {}  # by name, in lower case for the sake of file systems that ignore it

    def of(self, plan: Plan) -> str:
        identity = plan["study"]["model"]
        key = digest({part: value for part, value in identity.items() if part not in _HOW_IT_RAN})
        if key not in self._names:
            name = file_name(PurePath(described_model(plan)["name"]).name)
            if weights := identity.get("weights"):  # a server's are unknown
                taken = self._weights.setdefault(name.lower(), weights) != weights
                if taken and "origin" in plan:  # earlier formats keep the names that their release printed
                    name = f"{name}-{weights[:6]}"
            self._names[key] = name
        return self._names[key]


def named_plans(plans: Mapping[str, Plan]) -> list[NamedPlans]:
    named, model_names = [], _ModelNames()
    plain_names, headings = set(), set()
    for group in _grouped(plans):
        study, model = _first(group)["study"], model_names.of(_first(group))
        name = study["benchmark"], model.lower()
        mark = next(iter(group))[:6] if study["departures"] or name in plain_names else ""
        if not mark:
            plain_names.add(name)
        protocol = {**study["protocol"], **study["departures"]}
        heading = digest(name, protocol)
        if heading in headings:  # the same name and protocol, with another precision, config or data
            protocol["variant"] = mark
        headings.add(heading)
        named.append(NamedPlans(group, model, mark, protocol))
    return named
