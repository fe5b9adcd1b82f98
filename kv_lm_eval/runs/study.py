"""Joins a store's plans and results into studies, which reports and official files are made from."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from statistics import fmean
from typing import Any

from kv_lm_eval.reasoning import answer_of
from kv_lm_eval.runs.benchmark import Benchmark, Reference, SampleId, load_benchmark
from kv_lm_eval.runs.files import digest, file_name
from kv_lm_eval.runs.naming import described_model, named_plans
from kv_lm_eval.runs.software import versions_behind
from kv_lm_eval.runs.store import Store

BASELINES = ("dense", "original")


@dataclass(slots=True)
class Outcome:
    output: Any  # what the metric reads: for generation, the answer
    cache: Mapping[str, Any] | None = None  # the engine's CacheSize; others' prediction files have none
    unfinished: bool = False  # the reply ended while the model was still thinking
    score: Any = None
    fields: Mapping[str, Any] | None = None  # more for its prediction row
    versions: Sequence[str] = ()  # of the software that made it, as keys into the store


@dataclass(eq=False)
class Experiment:
    """One row of a table."""

    name: str
    method: str = ""
    parameters: str = ""  # the size, and all that differs from the method's defaults
    setting: Mapping[str, Any] = field(default_factory=dict)
    outcomes: dict[SampleId, Outcome] = field(default_factory=dict)
    compression: Mapping[str, Any] = field(default_factory=dict)  # how the contexts were cut as text, if they were

    @property
    def label(self) -> str:
        return f"{self.method} {self.parameters}".strip() or self.name


@dataclass
class Study:
    """Settings that ran on one model, under one protocol, on the same samples, and so can be paired."""

    benchmark: Benchmark
    name: str
    model: str
    protocol: Mapping[str, Any] = field(default_factory=dict)  # shown in every table
    scoring: Mapping[str, Any] = field(default_factory=dict)  # options of the metric
    references: dict[str, list[Reference]] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    experiments: list[Experiment] = field(default_factory=list)

    @property
    def dense(self) -> Experiment | None:
        return next((experiment for experiment in self.experiments if experiment.method in BASELINES), None)


def in_table_order(experiments: Iterable[Experiment]) -> list[Experiment]:
    """Dense first, then each method from its mildest size."""

    def place(experiment: Experiment) -> tuple[Any, ...]:
        size = experiment.setting.get("ratio") or -(experiment.setting.get("budget") or 0)
        budget = experiment.compression.get("budget", {})
        text = -(budget.get("target_token") or budget.get("compress_rate") or 0)
        return experiment.method not in BASELINES, experiment.method, experiment.parameters.split()[1:], text, size

    return sorted(experiments, key=place)


def result_key(request: str, setting: Mapping[str, Any]) -> str:
    return f"{request}-{setting['key']}"


def outcome_of(output: Any, cache: Mapping[str, Any] | None = None, thinking: bool = False) -> Outcome:
    """Of a reply, only the answer is scored. `thinking` says that the prompt itself opened the model's reasoning."""
    if not isinstance(output, str):
        return Outcome(output, cache)
    answer = answer_of(output, thinking)
    return Outcome(answer or "", cache, unfinished=answer is None)


def _outcome_by_first_rules(output: Any, cache: Mapping[str, Any] | None, thinking: bool) -> Outcome:
    """Plans that name no rules for replies knew only <think>. Their tables stay as they were printed."""
    if isinstance(output, str) and (thinking or output.lstrip().startswith("<think>")):
        _, ended, answer = output.rpartition("</think>")
        return Outcome(answer.lstrip() if ended else "", cache, unfinished=not ended)
    return Outcome(output, cache)


def _longest(plans: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Each task's plan with the most samples, the latest of them. Tasks keep their order."""
    by_length = sorted(plans, key=lambda plan: (len(plan["samples"]), "compression" not in plan))
    return {plan["task"]: plan for plan in [*plans, *by_length]}


def load_studies(store: Store, only: Collection[str] | None = None) -> list[Study]:
    """All that the store holds, or with `only`, what those plans asked for. Names are the same either way."""
    store.refresh()  # every process must see the same order, since the first to come gets the plain name
    studies = []
    for named in named_plans(store["plan"]):
        group = named.plans
        plans = list(group.values()) if only is None else [group[key] for key in only if key in group]
        if plans:
            studies.append(_join(store, plans, named.model, named.mark, named.protocol, _compressions(group.values())))
    return studies


def _compressions(plans: Iterable[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """By digest. One that was made again under the same name, with other weights say, gets a longer label."""
    found: dict[str, Mapping[str, Any]] = {digest(None): {}}
    taken = set()
    for own in (plan["compression"] for plan in plans if "compression" in plan):
        if (key := digest(own)) not in found:
            again = [key[:6]] * ((own["compressor"], own["label"]) in taken)
            found[key] = own | {"label": "_".join([own["label"], *again]), "parameters": own["parameters"] + again}
            taken.add((own["compressor"], own["label"]))
    return found


def _join(
    store: Store,
    plans: list[Mapping[str, Any]],
    model: str,
    mark: str,
    protocol: Mapping[str, Any],
    compressions: Mapping[str, Mapping[str, Any]],
) -> Study:
    """`mark` tells the study from others of the same model."""
    identity = plans[0]["study"]
    longest = _longest(plans)
    study = Study(
        load_benchmark(identity["benchmark"]),
        name=f"{model}_{mark}" if mark else model,
        model=model,
        protocol=protocol,
        scoring=identity["scoring"],
        references={task: [sample["reference"] for sample in plan["samples"]] for task, plan in longest.items()},
        provenance={
            "model": described_model(plans[0]),
            "tasks": {task: _task_provenance(plan) for task, plan in longest.items()},
        },
    )
    for key, compression in compressions.items():
        own = [plan for plan in plans if digest(plan.get("compression")) == key]
        for setting in {setting["key"]: setting for plan in own for setting in plan["settings"]}.values():
            if compression.get("method") != "original" or setting["label"] == "dense":  # else it is the plain setting
                experiment = _experiment(study, setting, mark, compression)
                experiment.outcomes.update(_outcomes(store, _longest(own), setting))
                if compression:
                    experiment.compression = {**experiment.compression, **_measured(store, _longest(own))}
                study.experiments.append(experiment)
    # They are one run under several names, so each pairs with every sample that any of them has.
    baselines = [experiment for experiment in study.experiments if experiment.method in BASELINES]
    for ours, theirs in permutations(baselines, 2):
        lacking = theirs.outcomes.keys() - ours.outcomes.keys()
        ours.outcomes |= {sample: replace(theirs.outcomes[sample], fields=None) for sample in sorted(lacking)}
    study.experiments = in_table_order(study.experiments)
    study.provenance |= versions_behind(store, plans, study.experiments)
    return study


def _measured(store: Store, plans: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The share of the text that the compressor left, and how many prompts were still too long for the reader."""
    samples = [sample for plan in plans.values() for sample in plan["samples"]]
    ratios = [fields["actual_ratio"] for sample in samples if (fields := store["fields"].get(sample["fields"]))]
    return {"actual_ratio": fmean(ratios) if ratios else None, "truncated": sum(each["truncated"] for each in samples)}


def _outcomes(
    store: Store, plans: Mapping[str, Mapping[str, Any]], setting: Mapping[str, Any]
) -> Iterator[tuple[SampleId, Outcome]]:
    results, failures = store["result"], store["failure"]
    for task, plan in plans.items():
        read = outcome_of if "replies" in plan else _outcome_by_first_rules
        for index, sample in enumerate(plan["samples"]):
            key = result_key(sample["request"], setting)
            if result := results.get(key) or failures.get(key):
                outcome = read(result["output"], result["cache"], sample["thinking"])
                outcome.versions = result.get("versions", ())
                if "original" in sample:
                    outcome.cache, outcome.fields = (
                        result["cache"] | sample["whole"],
                        store["fields"].get(sample["fields"]),
                    )
                yield (task, index), outcome


def _experiment(study: Study, setting: Mapping[str, Any], mark: str, compression: Mapping[str, Any]) -> Experiment:
    method, *parameters = setting["label"].split(":")
    parameters += [f"source={source}"] if (source := setting["resolved"].get("source")) else []
    name = _experiment_name(study.model, setting, mark)
    if not compression:
        return Experiment(name, method, " ".join(parameters), setting["resolved"])
    compressor, stacked = compression["compressor"], name.removeprefix(study.model).removeprefix("_dense")
    return Experiment(
        f"{compressor}_{study.benchmark.name}_{study.model}_{compression['label']}{stacked}",
        compression["method"] + f"+{method}" * (method != "dense"),
        " ".join([*compression["parameters"], *parameters, f"compressor={compressor}"]),
        setting["resolved"],
        compression={**compression, "kv": " ".join(parameters)},
    )


def _task_provenance(plan: Mapping[str, Any]) -> dict[str, Any]:
    counts = {"samples": len(plan["samples"]), "truncated": sum(sample["truncated"] for sample in plan["samples"])}
    return {**plan["source"], **counts, "options": plan["options"]}


def _experiment_name(model: str, setting: Mapping[str, Any], mark: str) -> str:
    method, *parameters = setting["label"].split(":")
    size = [f"{part[0]}{part.partition('=')[2]}" for part in parameters[:1]]  # r4 or b512
    unusual = mark or parameters[1:] or setting["resolved"]["method_version"] > 1 or "source" in setting["resolved"]
    return "_".join([model, file_name(method), *size, *([digest(mark, setting["key"])[:6]] if unusual else [])])
