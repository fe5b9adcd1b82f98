"""The sweep loop: runs what the store lacks, and stores each result as it finishes."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tqdm import tqdm

from kv_lm_eval.engine import Engine, Generation
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.errors import TooLargeError, UsageError
from kv_lm_eval.methods import Setting
from kv_lm_eval.reasoning import RULES
from kv_lm_eval.runs.benchmark import Protocol
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.processes import Processes
from kv_lm_eval.runs.prompts import Keep, Prompt, Task
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.software import store_versions
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import outcome_of, result_key
from kv_lm_eval.sizes import check_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    task: Task
    prompt: Prompt
    number: int  # in its task
    conditions: str  # the key of the model and the options
    request: str  # the key of those and the prompt

    def __len__(self) -> int:
        return len(self.prompt.tokens)


def _generate(
    engine: Engine, prompts: Sequence[Prompt], settings: Sequence[Setting], keep: Keep, **options: Any
) -> None:
    def store(index: int, column: int, generation: Generation) -> None:
        facts = {"new_tokens": len(generation.tokens), "finish_reason": generation.finish_reason}
        keep(index, column, {"output": generation.text, "cache": vars(generation.cache), **facts})

    engine.generate([prompt.request() for prompt in prompts], settings, on_result=store, **options)


class Sweep:
    """Tasks x settings under one protocol. Making one checks it, and runs nothing."""

    def __init__(
        self,
        engine: Engine | None,
        model: Mapping[str, Any],
        origin: Mapping[str, Any],
        settings: Sequence[Setting],
        protocol: Protocol,
        tasks: Sequence[Task],
        seed: int,
    ) -> None:
        """`model` is the model's identity, and `origin` its name, which is in no key.

        Without an engine, every task has `work` of its own.
        """
        self.origin = origin
        self.engine, self.model, self.settings, self.protocol, self.seed = engine, model, settings, protocol, seed
        self.records = [
            {"key": digest(setting.describe()), "label": str(setting), "resolved": setting.describe()}
            for setting in settings
        ]
        check_size("results in a run", len(settings) * sum(len(task.prompts) for task in tasks), "The sweep")
        plans, self.jobs = [], []
        for task in tasks:
            options = {**task.options, "seed": seed}
            if engine is not None and task.work is None:
                options = engine.resolve_options(**options).describe()
            conditions = digest(model, options, RULES)
            jobs = [
                _Job(task, each, at, conditions, _request_key(conditions, each)) for at, each in enumerate(task.prompts)
            ]
            plans.append(self._plan(task, options, jobs))
            self.jobs += jobs
        run = digest(plans)
        self.plans = {
            digest(run, plan["task"], *filter(None, [plan.get("compression")])): {**plan, "run": run} for plan in plans
        }

    def _plan(self, task: Task, options: Mapping[str, Any], jobs: list[_Job]) -> dict[str, Any]:
        protocol = self.protocol
        study = {"benchmark": protocol.benchmark.name, "model": self.model, "protocol": protocol.shown}
        return {
            "study": study | {"departures": protocol.departures, "scoring": protocol.scoring, "data": protocol.data},
            "task": task.name,
            "source": task.source,
            "options": options,
            **RULES,
            "settings": self.records,
            "samples": [
                {
                    "request": job.request,
                    "reference": job.prompt.reference,
                    "truncated": job.prompt.truncated,
                    "thinking": job.prompt.thinking,
                    **self._original(job),
                }
                for job in jobs
            ],
            **({"compression": task.compression} if task.compression else {}),
        }

    def _original(self, job: _Job) -> dict[str, Any]:
        """What a compressed prompt is paired with, and measured against."""
        if (whole := job.prompt.original) is None:
            return {}
        size = {"seen": whole.split - 1, "dense_bytes": 0}
        if self.engine is not None:
            measured = self.engine.anatomy.size([0] * len(self.engine.anatomy.layers), whole.split - 1, shrunk=False)
            size = {name: getattr(measured, name) for name in size}
        return {"original": _request_key(job.conditions, whole), "whole": size, "fields": digest(job.prompt.fields)}

    def _missing(self, store: Store, job: _Job) -> tuple[int, ...]:
        done = store["result"]
        return tuple(place for place, record in enumerate(self.records) if result_key(job.request, record) not in done)

    def tokens_left(self, store: Store) -> int:
        return sum(len(job) for job in self.jobs if self._missing(store, job))

    def unanswered(self, store: Store) -> int:
        keys = {result_key(job.request, record) for job in self.jobs for record in self.records}
        return len(keys - store["result"].keys() - store["failure"].keys())

    def outline(self, store: Store) -> list[dict[str, Any]]:
        """A row per task: its size, and how much of it is still to do."""
        rows = []
        for (name, label), grouped in groupby(
            self.jobs, lambda job: (job.task.name, job.task.compression.get("label"))
        ):
            jobs = list(grouped)
            row = {
                "suite": self.protocol.benchmark.name,
                "task": name,
                "prompt": label,
                "samples": len(jobs),
                "settings": len(self.settings),
            }
            sizes = {
                "longest prompt": max(map(len, jobs)) or None,
                "truncated": sum(job.prompt.truncated for job in jobs),
            }
            rows.append(row | sizes | {"to do": sum(len(self._missing(store, job)) for job in jobs)})
        return rows

    def run(self, scorer: Scorer) -> None:
        """The plans are stored first, so that a report knows what is still missing."""
        store, processes = scorer.store, Processes.launched()
        store.refresh()
        # A server that never answers must not take the name that the right one would get.
        if processes.leads and (self.engine is not None or not all(self._missing(store, job) for job in self.jobs)):
            self._store_plans(store)
        work = self._own_work(store, processes)
        total = sum(len(job) * len(missing) for (_, missing), jobs in work.items() for job in jobs)
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
        name, hidden = self.protocol.benchmark.name, not (total and processes.leads)
        with tqdm(total=total, desc=name, bar_format=layout, smoothing=0, disable=hidden) as bar:
            for (_, missing), jobs in work.items():
                for call in chunked(jobs, (len, jobs[0].task.call_tokens)):
                    try:
                        self._call(scorer, call, missing, bar)
                    except TooLargeError as error:  # the run goes on, and ends as incomplete
                        names = (f"{call[index].task.name}, sample {call[index].number}" for index in error.requests)
                        logger.error("%s", error.named(names))
        scorer.wait()
        processes.wait()

    def _store_plans(self, store: Store) -> None:
        if not self.plans.keys() <= store["plan"].keys():
            for fields in (job.prompt.fields for job in self.jobs if job.prompt.fields):
                store.put("fields", digest(fields), fields)
            for key, plan in self.plans.items():
                store.put("plan", key, {**plan, "origin": self.origin, "created": time.time_ns()})

    def _own_work(self, store: Store, processes: Processes) -> dict[tuple[str, tuple[int, ...]], list[_Job]]:
        """Tasks with the same options share batches. So do samples that lack the same settings."""
        jobs = {job.request: job for job in self.jobs}
        # A fast process must not change the store before a slow one has seen what is missing.
        lacking = processes.agreed(
            {key: missing for key, job in jobs.items() if (missing := self._missing(store, job))}
        )
        if lacking.keys() - jobs.keys():
            raise UsageError(f"Process {processes.rank} has another model, other data or other options than process 0.")
        work = defaultdict(list)
        for key, missing in lacking.items():
            work[jobs[key].conditions, tuple(missing)].append(jobs[key])
        together = [job for own in work.values() for job in own if job.task.divides_itself]
        apart = [job for own in work.values() for job in own if not job.task.divides_itself]
        own = {
            job.request for job in together + processes.share(apart, lambda job: len(job) * len(lacking[job.request]))
        }
        return {kind: mine for kind, every in work.items() if (mine := [job for job in every if job.request in own])}

    def _call(self, scorer: Scorer, jobs: list[_Job], missing: tuple[int, ...], bar: tqdm) -> None:
        def keep(index: int, column: int, result: dict[str, Any]) -> None:
            job, key = jobs[index], result_key(jobs[index].request, self.records[missing[column]])
            kind = "failure" if result.get("failed") else "result"  # a failure is shown, and tried again on a rerun
            if self.engine is None:
                self._store_plans(scorer.store)
            scorer.store.put(kind, key, {"versions": [store_versions(scorer.store)], **result})
            output = outcome_of(scorer.store[kind][key]["output"], thinking=job.prompt.thinking).output
            scorer.submit(self.protocol.benchmark, job.task.name, [output], job.prompt.reference, self.protocol.scoring)
            bar.update(len(job))

        task, settings = jobs[0].task, [self.settings[place] for place in missing]
        work: Callable[..., None] = task.work or _generate
        work(self.engine, [job.prompt for job in jobs], settings, keep, seed=self.seed, **task.options)


def _request_key(conditions: str, prompt: Prompt) -> str:
    return digest(conditions, prompt.split, hashlib.sha256(prompt.tokens).hexdigest(), prompt.identity)
