"""Which releases of the software made each result. They are in no key, so an upgrade repeats nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.store import Store

if TYPE_CHECKING:
    from kv_lm_eval.runs.study import Experiment


@cache
def installed_versions() -> dict[str, str]:
    return {name: version(name) for name in ("kv-lm-eval", "torch", "transformers")}


def store_versions(store: Store) -> str:
    """Returns the key by which results refer to them."""
    versions = installed_versions()
    key = digest(versions)[:8]
    store.put("versions", key, versions)
    return key


def versions_behind(
    store: Store, plans: Iterable[Mapping[str, Any]], experiments: Iterable["Experiment"]
) -> dict[str, Any]:
    """For a study's provenance. Where there are several, `results_by_versions` counts the results of each, in order."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for experiment in experiments:
        for (task, _), outcome in experiment.outcomes.items():
            for key in outcome.versions:
                counts[key][f"{experiment.name} {task}"] += 1
    keys = [key for key in store["versions"] if key in counts]
    if not keys:  # before format 3 they stood in the plans
        planned = [plan["versions"] for plan in plans if "versions" in plan]
        return {"versions": list({digest(versions): versions for versions in planned}.values())}
    provenance = {"versions": [store["versions"][key] for key in keys]}
    if len(keys) > 1:
        provenance["results_by_versions"] = [dict(counts[key]) for key in keys]
    return provenance
