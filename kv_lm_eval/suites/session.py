"""A command's model, settings and store, from its options."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import DENSE, Compressor, Setting, method_class
from kv_lm_eval.methods.setting import SIZES, split_setting
from kv_lm_eval.report import print_tables, report_store, write_table_json
from kv_lm_eval.runs.prompts import Task
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import Summary, summarise
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import load_studies

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine
    from kv_lm_eval.runs.benchmark import Protocol

logger = logging.getLogger(__name__)


def sweep_settings(options: argparse.Namespace) -> list[Setting]:
    """Dense, then each method at each size. A method that names its own size runs at that one only."""
    sizes = [{"ratio": ratio} for ratio in options.ratios or []] + [{"budget": size} for size in options.budgets or []]
    settings = [DENSE]
    for text in options.methods:
        name, own = split_setting(text)
        kind = method_class(name)
        spelled_out = {kind.aliases.get(parameter, parameter) for parameter in own}
        shared = {field.name: getattr(options, field.name, None) for field in fields(kind)}
        shared = {key: shared[key] for key in shared.keys() & {"num_sink", "num_recent"} - spelled_out}
        parameters = {key: value for key, value in shared.items() if value is not None} | own
        if not issubclass(kind, Compressor) or own.keys() & SIZES:
            settings.append(Setting.create(name, **parameters))
            continue
        if not sizes:
            logger.info("No ratio or budget given, so the ratio is 4.")
            sizes = [{"ratio": 4}]
        settings += [Setting.create(name, **size, **parameters) for size in sizes]
    return list(dict.fromkeys(settings))


class Session:
    """Checks the options at once, and loads the model only when it is needed."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.settings = sweep_settings(options)
        if options.output_file and options.output_file.is_dir():
            raise UsageError(f"--output_file {options.output_file} is a folder.")
        if options.output_dir.exists() and not options.output_dir.is_dir():
            raise UsageError(f"--output_dir {options.output_dir} is not a folder.")
        self.store = Store(options.output_dir)

    @cached_property
    def engine(self) -> "Engine":
        from kv_lm_eval.engine import Engine

        if self.options.model is None:
            logger.info("No --model given, so %s runs.", DEFAULT_MODEL)
        return Engine(self.options.model or DEFAULT_MODEL, device=self.options.device, dtype=self.options.dtype)

    def run(self, protocol: "Protocol", tasks: Sequence[Task]) -> list[Summary]:
        """Runs what is missing, reports on the whole folder, and prints and returns this run's part."""
        from kv_lm_eval.engine.fingerprint import model_identity
        from kv_lm_eval.runs.sweep import Sweep

        options = self.options
        seeded: dict[str, Any] = {"seed": options.seed} if options.seed else {}
        protocol = replace(protocol, departures={**protocol.departures, **seeded})
        with Scorer(self.store) as scorer:
            model = model_identity(self.engine.model, self.engine.tokenizer)
            plans = Sweep(self.engine, model, self.settings, scorer).run(protocol, tasks, options.seed)
            studies = load_studies(self.store, only=plans)
            scorer.score(studies)
            summaries = [summarise(study) for study in studies]
            print_tables(summaries, options.tolerance)
            if options.output_file:
                write_table_json(summaries, options.output_file, options.tolerance)
            report_store(scorer, options.output_dir, options.tolerance)
        logger.info("Workbooks, tables and plots are in %s.", options.output_dir.resolve())
        return summaries
