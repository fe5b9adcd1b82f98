"""Turns compressed files into samples for a reader, at any budget that their scores allow."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.prompt import CompressorModel, PromptBudget, PromptCompressor, PromptMethod
from kv_lm_eval.prompt.base import Chunked, Original
from kv_lm_eval.runs.files import Row, digest
from kv_lm_eval.source import Source
from longbench.compressed_file import CompressedFile, method_string, source_fields, superseded, with_texts
from longbench.compression import prompt_methods
from longbench.compressor_folders import SUFFIX, folder_to_read, is_model_folder
from longbench.prompting import Samples, samples_of
from longbench.sources import chosen_tasks, find_sources, first_rows
from longbench.suite import Suite


@dataclass(frozen=True)
class Variants:
    """One task: its whole contexts, and each way of cutting them."""

    original: Samples
    compressed: list[Samples]


class CompressedData:
    def __init__(self, suite: Suite, options: argparse.Namespace) -> None:
        self.suite, self.options = suite, options
        methods, self.budgets = prompt_methods(options)
        self.folder = folder_to_read(options.output_dir, options.compressor)
        self.controls = [method for method in methods if not isinstance(method, Chunked)]
        # Any file has the rows that the controls need.
        self.methods = [method for method in methods if isinstance(method, Chunked)] or self.controls[:1]
        if not options.no_baseline:
            self.controls = list(dict.fromkeys([Original(), *self.controls]))
        self._model = cache(CompressorModel)

    def _file(self, task: str, method: PromptMethod, budget: PromptBudget) -> CompressedFile:
        return CompressedFile.of(self.folder, self.suite, task, method, budget)

    def tasks(self) -> list[str]:
        if self.options.tasks:
            return chosen_tasks(self.suite, self.options.tasks)
        files = (
            (task, self._file(task, method, self.budgets[0])) for task in self.suite.tasks for method in self.methods
        )
        found = list(dict.fromkeys(task for task, file in files if file.path.is_file()))
        if not found:
            pattern = self._file("<task>", self.methods[0], self.budgets[0]).path
            raise UsageError(f"There is no {pattern}. Run compress.py with the same options first.")
        return found

    def variants(self, task: str) -> Variants:
        compressed: list[Samples] = []
        sources: list[Row] = []
        longest: list[str] = []
        facts: dict[str, Any] = {}
        for method in self.methods:
            for file in dict.fromkeys(self._file(task, method, budget) for budget in self.budgets):
                budgets = [budget for budget in self.budgets if self._file(task, method, budget) == file]
                settings, keys, rows, texts = self._read(file, method, budgets)
                if any(ours != theirs for ours, theirs in zip(keys, longest, strict=False)):
                    raise UsageError(f"{file.path} was made from other data than the other methods' files.")
                own = {"file": file.path.name, "limited": settings["limited"] or len(keys) < len(settings["rows"])}
                if len(keys) > len(longest):
                    longest, sources, facts = keys, rows, own
                for budget, fields in texts.items():
                    compressed.append(self._samples(task, rows, fields, own, method, budget, settings))
        if self.options.data_dir:
            [source] = find_sources(self.suite, [task], self.options.data_dir).values()
            if [digest(row) for _, row in first_rows(self.suite, source, len(longest))[0]] != longest:
                raise UsageError(f"The compressed files of {task} were not made from {source}. Run compress.py again.")
        where = str(self.folder / self.suite.name / facts["file"])
        original = samples_of(self.suite, task, [(where, row) for row in sources], facts)
        for method in reversed(self.controls):
            whole = isinstance(method, Original)
            fields = [{"actual_ratio": 1.0} if whole else {"compressed_prompt": "", "actual_ratio": 0.0}] * len(sources)
            compressed.insert(0, self._samples(task, sources, fields, facts, method, None, {}))
        # The last row's classes serve a whole file, so a shorter one takes the longest's.
        return Variants(
            original, [replace(each, references=original.references[: len(each.texts)]) for each in compressed]
        )

    def _read(
        self, file: CompressedFile, method: PromptMethod, budgets: Sequence[PromptBudget]
    ) -> tuple[Row, list[str], list[Row], dict[PromptBudget, list[Row]]]:
        """The file's settings, its rows' keys and source fields, and each budget's text for them."""
        settings = file.settings({})
        if not settings:
            raise UsageError(f"There is no {file.path}. Run compress.py with the same options, or give --tasks.")
        as_it_is = superseded(settings["method"], method.describe())  # only the texts that it holds can be read
        keys, (saved, _) = settings["rows"][: self.options.limit], file.index()
        if not as_it_is:
            file.settings({"method": method.describe()})
        if lacking := [number for number, key in enumerate(keys, 1) if key not in saved]:
            raise UsageError(
                f"{file.path}: row {lacking[0]} is missing or damaged ({len(lacking)} in all). "
                "Run compress.py again, which redoes only those."
            )
        given = self.options.compressor  # a folder may have moved since
        place = given if given and is_model_folder(given) else settings["model"]
        revision = None if Path(place).is_dir() else settings.get("revision")
        source = Source(place, revision=revision, trust_remote_code=self.options.trust_remote_code)
        compressor = PromptCompressor(method, self._model(source))
        sources, texts = [], {budget: list[Row]() for budget in budgets if isinstance(method, Chunked)}
        for row in file.rows(saved[key] for key in keys):
            if not set(map(str, texts)) <= set(row["budgets"]):
                if as_it_is:
                    raise UsageError(f"{file.path} is from an earlier version of its method, and lacks this budget.")
                row = with_texts(row, compressor, compressor.split(row["context"]), budgets)
            sources.append(source_fields(row))
            for budget, own in texts.items():
                found = row["more_budgets"].get(str(budget), row)
                own.append({name: found[name] for name in ("compressed_prompt", "actual_ratio")})
        return settings, keys, sources, texts

    def _samples(
        self,
        task: str,
        rows: list[Row],
        texts: list[Row],
        facts: Row,
        method: PromptMethod,
        budget: PromptBudget | None,
        settings: Row,
    ) -> Samples:
        name, pairs = method.shown_name(), list(zip(rows, texts, strict=True))
        cut = [(facts["file"], row | {"context": own.get("compressed_prompt", row["context"])}) for row, own in pairs]
        label = method_string(method, budget)
        if settings and superseded(settings["method"], method.describe()):
            label += f"_v{settings['method']['method_version']}"
        compression = {
            "compressor": self.folder.name.removesuffix(SUFFIX),
            "method": name,
            "label": label,
            "budget": vars(budget) if budget else {},
            "parameters": [budget.size, budget.budget_policy, *method.name_parts()] if budget else [],
            "made_with": {
                key: settings[key] for key in ("method", "resolved", "checkpoint", "dtype", "size") if key in settings
            },
        }
        fields = [{key: row[key] for key in row if key != "context"} | {"method": name} | own for row, own in pairs]
        return replace(samples_of(self.suite, task, cut, facts), compression=compression, fields=fields)
