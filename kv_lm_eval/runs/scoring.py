"""Scores outputs in worker processes, each distinct one once, and keeps the scores in the store."""

import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from loky import ProcessPoolExecutor, cpu_count

from kv_lm_eval.runs.benchmark import Benchmark, Reference
from kv_lm_eval.runs.files import digest
from kv_lm_eval.runs.processes import Processes
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import Outcome, Study

_CHUNK = 32  # outputs per message to a worker
_MAX_WORKERS = 16
_IDLE_SECONDS = 10  # after which a worker leaves, also when its parent was killed


def _yield_to_the_model() -> None:
    if hasattr(os, "nice"):
        os.nice(10)


def _score_all(jobs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: benchmark.score(*arguments) for key, (benchmark, *arguments) in jobs.items()}


def sample_key(benchmark: Benchmark, task: str, reference: Reference, options: Mapping[str, Any]) -> str:
    return digest(benchmark.name, benchmark.metric_version, task, reference, options)


class Scorer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._pool: ProcessPoolExecutor | None = None
        self._asked: set[str] = set()
        self._waiting: dict[str, Any] = {}
        self._running: list[Future[dict[str, Any]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=failure is not None)

    def submit(
        self, benchmark: Benchmark, task: str, outputs: Iterable[Any], reference: Reference, options: Mapping[str, Any]
    ) -> list[str]:
        """Starts to score one sample's outputs and returns their keys, without waiting."""
        sample = sample_key(benchmark, task, reference, options)
        keys = []
        for output in outputs:
            keys.append(key := digest(sample, output))
            if key not in self.store["score"] and key not in self._asked:
                self._asked.add(key)
                self._waiting[key] = benchmark, task, output, reference, options
        if len(self._waiting) >= _CHUNK:
            self._send()
        while self._running and self._running[0].done():
            self._keep_oldest()
        return keys

    def score(self, studies: Iterable[Study]) -> None:
        """Fills in every outcome's score."""
        keyed: list[tuple[Outcome, str]] = []
        for study in studies:
            for task, references in study.references.items():
                for index, reference in enumerate(references):
                    found = (experiment.outcomes.get((task, index)) for experiment in study.experiments)
                    outcomes = [outcome for outcome in found if outcome]
                    outputs = (outcome.output for outcome in outcomes)
                    keys = self.submit(study.benchmark, task, outputs, reference, study.scoring)
                    keyed += zip(outcomes, keys, strict=True)
        self.wait()
        for outcome, key in keyed:
            outcome.score = self.store["score"][key]

    def wait(self) -> None:
        self._send()
        while self._running:
            self._keep_oldest()

    def _send(self) -> None:
        if self._waiting:
            # An idle worker may leave just as work arrives. loky replaces it and loses nothing; a crash still raises.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning, "loky")
            self._pool = self._pool or ProcessPoolExecutor(
                max(1, min(cpu_count(), _MAX_WORKERS) // Processes.launched().count),
                timeout=_IDLE_SECONDS,
                initializer=_yield_to_the_model,
            )
            self._running.append(self._pool.submit(_score_all, self._waiting))
            self._waiting = {}

    def _keep_oldest(self) -> None:
        for key, score in self._running.pop(0).result().items():
            self.store.put("score", key, score)
