"""Keeps predictions that were scored from files in the store, so that later reports still have their rows."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from kv_lm_eval.runs.files import Row, digest
from kv_lm_eval.runs.prediction_folders import Predictions, as_studies
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import Experiment, Study, load_studies

_MARKS = {"variant", "files"}  # in a protocol, these only tell namesakes apart


def remember(
    store: Store, source: str, benchmarks: Sequence[str], predictions: Sequence[Predictions], scoring: Mapping[str, Any]
) -> None:
    """`predictions` are all that the folder `source` holds of these benchmarks. They replace what it held before."""
    own_studies = load_studies(store)
    latest = _latest_readings(store)
    for benchmark in benchmarks:
        found = [each for each in predictions if each.benchmark == benchmark]
        new_studies = [study for study in as_studies(found, scoring) if not _is_among(study, own_studies)]
        names = {experiment.name for study in new_studies for experiment in study.experiments}
        kept = {digest(vars(each)): vars(each) for each in found if each.name in names}
        for key, value in kept.items():
            store.put("predictions", key, value)
        reading: Row = {"benchmark": benchmark, "folder": source, "scoring": scoring, "predictions": list(kept)}
        if list(kept) != latest.get(_subject(reading), {}).get("predictions", []):
            reading["created"] = time.time_ns()
            store.put("reading", digest(reading), reading)


def _subject(reading: Mapping[str, Any]) -> str:
    return digest(reading["benchmark"], reading["folder"], reading["scoring"])


def _latest_readings(store: Store) -> dict[str, Mapping[str, Any]]:
    readings = sorted(store["reading"].values(), key=lambda reading: reading["created"])
    return {_subject(reading): reading for reading in readings}


def outside_studies(store: Store, own_studies: Sequence[Study]) -> list[Study]:
    """What was remembered, less what repeats another study. No two studies get one name."""
    studies = list(own_studies)
    for reading in _latest_readings(store).values():
        keys = [key for key in reading["predictions"] if key in store["predictions"]]  # a line may be damaged
        for study in as_studies([Predictions(**store["predictions"][key]) for key in keys], reading["scoring"]):
            if _is_among(study, studies):
                continue
            rivals = [each for each in studies if each.benchmark.name == study.benchmark.name]
            if any(each.name == study.name for each in rivals):
                mark = digest(_subject(reading), [experiment.name for experiment in study.experiments])[:6]
                study.name, study.protocol = f"{study.name}_{mark}", {**study.protocol, "files": mark}
                taken = {experiment.name for each in rivals for experiment in each.experiments}
                for experiment in study.experiments:
                    if experiment.name in taken:
                        experiment.name += f"_{mark}"
            studies.append(study)
    return studies[len(own_studies) :]


def _is_among(study: Study, others: Sequence[Study]) -> bool:
    """Whether one of `others` holds every output of the study, as the store does for the files that it wrote."""
    for other in others:
        if (other.benchmark.name, other.scoring) != (study.benchmark.name, study.scoring):
            continue
        if not _same_model(study, other):
            continue
        if any(study.protocol.get(name) != other.protocol[name] for name in other.protocol.keys() - _MARKS):
            continue
        if all(any(_repeats(study, ours, other, theirs) for theirs in other.experiments) for ours in study.experiments):
            return True
    return False


def _same_model(study: Study, other: Study) -> bool:
    """Joining stores can rename a model after its files were written."""
    ours, theirs = (each.provenance.get("model", {}).get("weights") for each in (study, other))
    return study.model == other.model or (ours is not None and ours == theirs)


def _repeats(study: Study, ours: Experiment, other: Study, theirs: Experiment) -> bool:
    if ours.setting != theirs.setting or ours.compression.get("label") != theirs.compression.get("label"):
        return False
    if not ours.setting and len(ours.outcomes) != len(theirs.outcomes):  # only a name links them
        return False
    for (task, at), outcome in ours.outcomes.items():
        twin = theirs.outcomes.get((task, at))
        if twin is None or twin.output != outcome.output or other.references[task][at] != study.references[task][at]:
            return False
    return True
