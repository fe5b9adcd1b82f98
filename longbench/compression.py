"""`compress.py`: checks all the work, then compresses the rows that the files lack."""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from kv_lm_eval.errors import UsageError
from kv_lm_eval.prompt import CompressorFactory, CompressorModel, PromptBudget, PromptCompressor, PromptMethod
from kv_lm_eval.prompt.base import Chunked, Scorer
from kv_lm_eval.runs.files import Row, checked_folder, digest
from kv_lm_eval.runs.processes import Processes
from kv_lm_eval.runs.rows import read_rows
from kv_lm_eval.suites.options import engine_choices, model_source
from longbench.compressed_file import CompressedFile, source_fields, text_fields, with_texts
from longbench.compressor_folders import folder_to_write
from longbench.prompting import question_of
from longbench.sources import Source, find_sources, first_rows
from longbench.suite import Suite

_CHARACTERS_PER_TOKEN, _PASSES_PER_BATCH = 4, 8
logger = logging.getLogger("kv_lm_eval.longbench")


def prompt_methods(options: argparse.Namespace) -> tuple[list[PromptMethod], list[PromptBudget]]:
    shared = {name: getattr(options, name) for name in ("chunk_size", "contrast_alpha", "rollout_m")}
    shared = {name: value for name, value in shared.items() if value is not None}
    methods = list(dict.fromkeys(CompressorFactory.method(text, shared) for text in options.methods))
    sizes: list[dict[str, Any]] = [{"target_token": count} for count in options.target_token or []]
    sizes += [{"compress_rate": rate} for rate in options.compress_rate or []]
    budgets = [PromptBudget(**size, budget_policy=options.budget_policy or "chunk") for size in sizes or [{}]]
    for method in methods:
        method.check_budget(budgets[0])
    return methods, budgets


class _Data:
    def __init__(self, suite: Suite, task: str, source: Source, limit: int | None) -> None:
        self.suite, self.task, self.source = suite, task, source
        rows, self.limited = first_rows(suite, source, limit)
        suite.references(task, rows, predicted=False)
        self.keys = [digest(row) for _, row in rows]
        self.rows = dict(zip(self.keys, rows, strict=True))
        self.questions = {key: question_of(suite, task, row, where) for key, (where, row) in self.rows.items()}

    def order(self, file: CompressedFile) -> tuple[list[str], bool]:
        """Our rows and those that a run with a higher limit finished, and whether the source has still more."""
        saved, _ = file.index()
        if saved.keys() <= self.rows.keys():
            return self.keys, self.limited
        every = [(digest(row), _id_of(row)) for _, row in read_rows(self.source, self.suite.row_schema)]
        keys, ids = [key for key, _ in every], {each for _, each in every} - {None}
        if any(_id_of(row) not in ids for row in file.rows(saved[key] for key in saved.keys() - set(keys))):
            raise UsageError(f"{file.path} was made from other data than {self.source}. Give another --save_dir.")
        last = max((at for at, key in enumerate(keys) if key in saved), default=0)
        count = max(last + 1, len(self.keys))
        return keys[:count], count < len(keys)


def _id_of(row: Row) -> str | None:
    found = row.get("_id", row.get("id"))
    return None if found is None else str(found)


class _Job:
    """One method on one data set. Making one checks it, and loads the model only if rows are missing."""

    def __init__(self, compressor: PromptCompressor, data: _Data, budgets: Sequence[PromptBudget]) -> None:
        self.compressor, self.data = compressor, data
        method, model = compressor.method, compressor.model
        assert compressor.folder is not None
        self.files: dict[CompressedFile, list[PromptBudget]] = defaultdict(list)
        for budget in budgets if isinstance(method, Chunked) else budgets[:1]:
            self.files[CompressedFile.of(compressor.folder, data.suite, data.task, method, budget)].append(budget)
        self.facts: dict[str, Any] = {"method": method.describe()}
        missing = [key for keys in self._missing().values() for key in keys]
        if isinstance(method, Chunked):
            self.facts |= {"checkpoint": model.checkpoint, "dtype": None if model.dtype == "auto" else model.dtype}
            self.facts |= {"weights": model.weights_identity, "tokenizer": model.tokenizer_identity}
            self._saved_settings()
            if missing:
                weights = method.weights(model)
                self.facts |= {"dtype": str(weights.dtype).removeprefix("torch."), "size": weights.num_parameters()}
        for key in missing:
            where, row = data.rows[key]
            try:
                method.check(model, row["context"], data.questions[key])
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None
        self.facts |= {"resolved": compressor.ready.parameters} if missing else {}
        for file in self._saved_settings():
            data.order(file)

    def _saved_settings(self) -> dict[CompressedFile, Row]:
        return {file: file.settings(self.facts) for file in self.files}

    def _missing(self) -> dict[tuple[CompressedFile, ...], list[str]]:
        """Rows by the files that lack them."""
        saved, missing = {file: file.index()[0] for file in self.files}, defaultdict(list)
        for key in self.data.rows:
            if files := tuple(file for file in self.files if key not in saved[file]):
                missing[files].append(key)
        return missing

    def run(self) -> None:
        with ExitStack() as locks:
            for path in sorted(file.path for file in self.files):
                path.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
            name, orders = self.compressor.model.name, {}
            for file, settings in self._saved_settings().items():
                orders[file], limited = self.data.order(file)
                known = {key: value for key, value in self.facts.items() if value is not None}
                place = str(Path(name).resolve()) if Path(name).is_dir() else name
                if revision := self.compressor.model.source.revision:
                    known["revision"] = revision
                file.write_settings(settings | known | {"model": place, "limited": limited, "rows": orders[file]})
            missing = self._missing()
            total, label = sum(map(len, missing.values())), f"{self.data.task} {self.compressor.method.shown_name()}"
            with tqdm(total=total, desc=label, unit="row", disable=not total) as bar:
                for files, keys in missing.items():
                    for batch in self._batches(keys):
                        self._compress(batch, files)
                        bar.update(len(batch))
            for file, order in orders.items():
                self._tidy(file, order)
                print(file.path)

    def _batches(self, keys: list[str]) -> Iterator[list[str]]:
        from kv_lm_eval.engine.batching import chunked
        from kv_lm_eval.engine.limits import pass_tokens

        method = self.compressor.method
        room = pass_tokens(method.weights(self.compressor.model).device) if isinstance(method, Chunked) else 0
        room *= _PASSES_PER_BATCH * _CHARACTERS_PER_TOKEN
        return chunked(keys, (lambda key: len(self.data.rows[key][1]["context"]), room))

    def _compress(self, keys: list[str], files: Sequence[CompressedFile]) -> None:
        compressor, start = self.compressor, time.perf_counter()
        rows = [self.data.rows[key][1] for key in keys]
        contexts = [
            compressor.split(row["context"], self.data.questions[key]) for key, row in zip(keys, rows, strict=True)
        ]
        scores = compressor.score(contexts)
        budgets = [budget for file in files for budget in self.files[file]]
        results = compressor.cut(contexts, scores, budgets)
        per_token = (time.perf_counter() - start) / max(1, sum(map(len, contexts)))
        for key, row, context, own, texts in zip(keys, rows, contexts, scores, results, strict=True):
            by_budget = dict(zip(budgets, texts, strict=True))
            chunks = context.chunks if isinstance(compressor.method, Scorer) else ()
            measured = {
                "original_tokens": context.ids,
                "scores": [_shortest(own[chunk.start : chunk.stop]) for chunk in chunks],
                "processing_time": per_token * len(context),
                "source": key,
            }
            for file in files:
                fields = text_fields(self.files[file], [by_budget[budget] for budget in self.files[file]])
                file.append(source_fields(row) | {"method": compressor.method.shown_name()} | fields | measured)

    def _tidy(self, file: CompressedFile, order: list[str]) -> None:
        """Puts the rows in order, at this run's budgets, and drops damaged lines."""
        (saved, lines), budgets = file.index(), self.files[file]
        kept, labels = [saved[key] for key in order if key in saved], list(map(str, budgets))
        scored = isinstance(self.compressor.method, Scorer)

        def current(row: Row) -> Row:
            if row["budgets"] == labels or not scored:
                return row
            return with_texts(row, self.compressor, self.compressor.split(row["context"]), budgets)

        if kept != list(saved.values()) or lines != len(kept) or (scored and any(x.budgets != labels for x in kept)):
            file.rewrite(map(current, file.rows(kept)))


def _shortest(scores: np.ndarray) -> list[float]:
    """With no more digits than float32 has."""
    return scores.astype(str).astype(float).tolist()


def compress_files(suite: Suite, options: argparse.Namespace) -> None:
    methods, budgets = prompt_methods(options)
    checked_folder(options.output_dir, "--save_dir")
    sources = find_sources(suite, options.tasks, options.data_dir)
    every = [_Data(suite, task, source, options.limit) for task, source in sources.items()]

    @cache
    def model_of(name: str) -> CompressorModel:
        return CompressorModel(model_source(options, name), options.device, options.dtype, **engine_choices(options))

    jobs = []
    for method in methods:
        if options.model is None:
            logger.info("No --model given, so %s uses %s.", method.shown_name(), method.default_model)
        model = model_of(options.model or method.default_model)
        compressor = PromptCompressor(method, model, folder_to_write(options.output_dir, model))
        jobs += [_Job(compressor, data, budgets) for data in every]
    for job in Processes.launched().share(
        jobs, lambda job: sum(len(row["context"]) for _, row in job.data.rows.values())
    ):
        job.run()
