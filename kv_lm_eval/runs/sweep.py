"""The sweep loop: runs what the store lacks, and stores each result as it finishes."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from tqdm import tqdm

from kv_lm_eval.engine import Engine, Generation
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.methods import Setting
from kv_lm_eval.runs.benchmark import Protocol
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.prompts import Prompt, Task
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import outcome_of, result_key

_CALL_TOKENS = 2**22  # per call of the engine, which holds them as Python numbers


@dataclass(frozen=True)
class _Job:
    task: str
    prompt: Prompt
    request: str  # its key

    def __len__(self) -> int:
        return len(self.prompt.tokens)


class Sweep:
    def __init__(self, engine: Engine, model: Mapping[str, Any], settings: Sequence[Setting], scorer: Scorer) -> None:
        """`model` is the engine's `model_identity`."""
        self.engine, self.model, self.settings, self.scorer = engine, model, settings, scorer
        self.store: Store = scorer.store
        self.records = [
            {"key": digest(setting.describe()), "label": str(setting), "resolved": setting.describe()}
            for setting in settings
        ]

    def run(self, protocol: Protocol, tasks: Sequence[Task], seed: int) -> list[str]:
        """Returns the keys of its plans. They are stored first, so that a report knows what is still missing."""
        plans = []
        # Tasks with the same options share batches. So do samples that lack the same settings.
        work: dict[tuple[str, tuple[int, ...]], list[_Job]] = defaultdict(list)
        given: dict[str, Mapping[str, Any]] = {}
        for task in tasks:
            options = asdict(self.engine.resolve_options(**task.options, seed=seed))
            given[conditions := digest(self.model, options)] = {**task.options, "seed": seed}
            jobs = [_Job(task.name, prompt, _request_key(conditions, prompt)) for prompt in task.prompts]
            plans.append(self._plan(protocol, task, options, jobs))
            for job in jobs:
                if missing := self._missing(job):
                    work[conditions, missing].append(job)
        run = digest(plans)
        keys = [digest(run, plan["task"]) for plan in plans]
        for key, plan in zip(keys, plans, strict=True):
            self.store.put("plan", key, {**plan, "run": run})

        total = sum(len(job) * len(missing) for (_, missing), jobs in work.items() for job in jobs)
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"
        with tqdm(total=total, desc=protocol.benchmark.name, bar_format=layout, smoothing=0, disable=not total) as bar:
            for (conditions, missing), jobs in work.items():
                for call in chunked(jobs, (len, _CALL_TOKENS)):
                    self._generate(protocol, call, missing, given[conditions], bar)
        return keys

    def _missing(self, job: _Job) -> tuple[int, ...]:
        done = self.store["result"]
        return tuple(place for place, record in enumerate(self.records) if result_key(job.request, record) not in done)

    def _plan(self, protocol: Protocol, task: Task, options: Mapping[str, Any], jobs: list[_Job]) -> dict[str, Any]:
        study = {"benchmark": protocol.benchmark.name, "model": self.model, "protocol": protocol.shown}
        return {
            "study": study | {"departures": protocol.departures, "scoring": protocol.scoring},
            "task": task.name,
            "source": task.source,
            "options": options,
            "versions": {name: version(name) for name in ("kv-lm-eval", "torch", "transformers")},
            "settings": self.records,
            "samples": [
                {
                    "request": job.request,
                    "reference": job.prompt.reference,
                    "truncated": job.prompt.truncated,
                    "thinking": job.prompt.thinking,
                }
                for job in jobs
            ],
        }

    def _generate(
        self, protocol: Protocol, jobs: list[_Job], missing: tuple[int, ...], options: Mapping[str, Any], bar: tqdm
    ) -> None:
        def keep(index: int, column: int, generation: Generation) -> None:
            job = jobs[index]
            result = {
                "output": generation.text,
                "new_tokens": len(generation.tokens),
                "finish_reason": generation.finish_reason,
                "cache": vars(generation.cache),
            }
            self.store.put("result", result_key(job.request, self.records[missing[column]]), result)
            output = outcome_of(result, job.prompt.thinking).output
            self.scorer.submit(protocol.benchmark, job.task, [output], job.prompt.reference, protocol.scoring)
            bar.update(len(job))

        requests = [job.prompt.request() for job in jobs]
        self.engine.generate(requests, [self.settings[place] for place in missing], on_result=keep, **options)


def _request_key(conditions: str, prompt: Prompt) -> str:
    return digest(conditions, prompt.split, hashlib.sha256(prompt.tokens).hexdigest())
