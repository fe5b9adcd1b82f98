"""A command's model, settings and store, from its options."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kv_lm_eval.errors import IncompleteError, UsageError
from kv_lm_eval.methods import DENSE, Compressor, Setting, method_class
from kv_lm_eval.methods.lst import LST
from kv_lm_eval.methods.recoding import Recoder
from kv_lm_eval.methods.setting import SIZES, split_setting
from kv_lm_eval.report import print_tables, report_store, write_table_json
from kv_lm_eval.report.tables import Table
from kv_lm_eval.report.text import as_terminal
from kv_lm_eval.runs.exports import open_folder
from kv_lm_eval.runs.files import checked_folder, file_name
from kv_lm_eval.runs.outputs import OutputFolder, drafting
from kv_lm_eval.runs.predictions import FileBenchmark
from kv_lm_eval.runs.processes import Processes
from kv_lm_eval.runs.prompts import Task
from kv_lm_eval.runs.scoring import Scorer
from kv_lm_eval.runs.statistics import summarise
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import load_studies
from kv_lm_eval.sizes import check_size
from kv_lm_eval.source import Source
from kv_lm_eval.suites.options import model_source, start_engine

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine
    from kv_lm_eval.runs.benchmark import Protocol
    from kv_lm_eval.runs.sweep import Sweep

logger = logging.getLogger(__name__)


def sweep_settings(options: argparse.Namespace, **forced: Any) -> list[Setting]:
    """Dense, then each method at each size. A method that names its own size runs at that one only."""
    sizes = [{"ratio": ratio} for ratio in options.ratios or []] + [{"budget": size} for size in options.budgets or []]
    check_size("settings", len(options.methods) * len(sizes), "The sweep")
    settings = [DENSE]
    for text in options.methods:
        name, own = split_setting(text)
        kind = method_class(name)
        spelled_out = {kind.aliases.get(parameter, parameter) for parameter in own}
        shared = {field.name: getattr(options, field.name, None) for field in fields(kind)}
        shared = {key: shared[key] for key in shared.keys() & {"num_sink", "num_recent"} - spelled_out}
        parameters = {key: value for key, value in shared.items() if value is not None} | own
        if options.lst_checkpoint and issubclass(kind, LST):
            parameters.setdefault("checkpoint", options.lst_checkpoint)
        if forced and issubclass(kind, Recoder):
            raise UsageError(f"{name} has no online form.")
        parameters |= forced if issubclass(kind, Compressor) else {}
        if not issubclass(kind, Compressor | Recoder) or own.keys() & {*SIZES, getattr(kind, "knob", "")}:
            settings.append(Setting.create(name, **parameters))
            continue
        if not sizes:
            logger.info("No ratio or budget given, so the ratio is 4.")
            sizes = [{"ratio": 4}]
        settings += [Setting.create(name, **size, **parameters) for size in sizes]
    return list(dict.fromkeys(settings))


class Workspace:
    """A model and an output folder. One command has its own; the suites of a sweep file share one."""

    def __init__(self, options: argparse.Namespace, deferred: bool = False) -> None:
        """With `deferred`, sweeps wait for `finish`."""
        if options.output_file and options.output_file.is_dir():
            raise UsageError(f"--output_file {options.output_file} is a folder.")
        checked_folder(options.output_dir, "--output_dir")
        self.options, self.deferred, self.store = options, deferred, Store(options.output_dir)
        self.sweeps: list[Sweep] = []

    @cached_property
    def source(self) -> Source:
        return model_source(self.options)

    @property
    def model_name(self) -> str:
        return self.source.name

    @cached_property
    def engine(self) -> "Engine":
        return start_engine(self.options, self.source)

    @cached_property
    def identity(self) -> dict[str, Any]:
        from kv_lm_eval.engine.fingerprint import model_identity

        return model_identity(self.engine.model, self.engine.tokenizer, self.source)

    def finish(self, dry_run: bool, workbook: bool = False) -> None:
        """Runs what is missing, prints the tables of these sweeps, and writes the reports of the whole folder."""
        options, summaries, leads = self.options, [], Processes.launched().leads
        if dry_run:
            print(as_terminal(Table([row for sweep in self.sweeps for row in sweep.outline(self.store)])))
            return
        own_tokens = sum(sweep.tokens_left(self.store) for sweep in self.sweeps) // Processes.launched().count
        for sweep in self.sweeps:
            if sweep.engine is not None and own_tokens:
                sweep.engine.expect(own_tokens)
        predictions: list[Path] = []
        with Scorer(self.store) as scorer:
            for sweep in self.sweeps:
                sweep.run(scorer)
                if not (leads and (studies := load_studies(self.store, only=sweep.plans))):
                    continue
                scorer.score(studies)
                summaries += [summarise(study) for study in studies]
                print_tables(summaries[-len(studies) :], options.tolerance)
                if isinstance(benchmark := sweep.protocol.benchmark, FileBenchmark):
                    predictions += [benchmark.folder_of(experiment) for experiment in studies[0].experiments]
            if not leads:
                return
            if options.output_file:
                write_table_json(summaries, options.output_file, options.tolerance)
            folder = open_folder(scorer)
            report_store(scorer, folder, options.tolerance, workbook)
        if predictions:
            print("\nPredictions:", *(folder.place_of(path) for path in predictions), sep="\n  ")
        logger.info("Workbooks, tables and plots are in %s.", options.output_dir.resolve())
        if missing := sum(sweep.unanswered(self.store) for sweep in self.sweeps):
            raise IncompleteError(
                f"{missing} results are missing, and left out of all scores. A rerun does only those."
            )


class Session:
    """One suite's run. It checks the options at once, and loads the model only when it is needed."""

    def __init__(self, options: argparse.Namespace, settings: list[Setting] | None = None) -> None:
        self.options, self.settings = options, settings or sweep_settings(options)
        self.workspace: Workspace = getattr(options, "workspace", None) or Workspace(options)

    @cached_property
    def engine(self) -> "Engine":
        return self.workspace.engine

    def extend(self, length: int, one_batch: bool = False) -> None:
        """Lets the model run past its own positions, for protocols that do so on purpose."""
        anatomy = self.engine.anatomy
        beyond = anatomy.max_length is not None and length > anatomy.max_length
        if beyond and not all(layer.rotation for layer in anatomy.layers):
            raise UsageError(f"The model has {anatomy.max_length} positions, and cannot run at {length}.")
        if beyond or one_batch:
            self.engine = start_engine(
                self.options, self.engine, max_length=length if beyond else None, one_batch=one_batch
            )

    def fitting_lengths(self, given: Sequence[int] | None, defaults: Sequence[int]) -> list[int]:
        """Lengths beyond the model's positions are refused if asked for, and skipped if they are defaults."""
        limit = self.engine.anatomy.max_length
        lengths = sorted(given or defaults)
        beyond = [length for length in lengths if limit and length > limit]
        if beyond and (given or beyond == lengths):
            raise UsageError(
                f"The model has {limit} positions, so it cannot run at {beyond}. Give other --context_lengths, "
                "RoPE scaling in --config, or --position_limit."
            )
        if beyond:
            logger.warning("Skipping %d lengths beyond the model's %d positions: %s.", len(beyond), limit, beyond)
        return lengths[: len(lengths) - len(beyond)]

    def inspect(self, task: Task, index: int, name: Path, output_file: Path | None = None) -> None:
        """Writes the page to `output_file`, or else to `name` in the output folder."""
        from kv_lm_eval.report.inspection import write_inspection

        if index >= len(task.prompts):
            raise UsageError(f"{task.name} has no sample {index}: it has {len(task.prompts)}.")
        if self.options.dry_run:
            path = output_file or self.options.output_dir / name
            print(f"{path}: {len(task.prompts[index].tokens)} tokens, {len(self.settings)} settings")
            return
        prompt, engine = task.prompts[index], self.engine
        request = prompt.request()
        [answers] = engine.generate([request], self.settings, **task.options, seed=self.options.seed)
        [kept] = engine.kept_positions([request], self.settings[1:], self.options.seed)
        title = f"{engine.model.name_or_path}: {task.name}, sample {index}"
        labels, layers = list(map(str, self.settings)), engine.anatomy.compressed
        with drafting() as draft:
            write_inspection(
                output_file or draft / name, title, prompt, engine.tokenizer, labels, answers, kept, layers
            )
            print(output_file or OutputFolder(self.workspace.store).add(draft)[0])

    def run(self, protocol: "Protocol", tasks: Sequence[Task]) -> None:
        options = self.options
        self.settings = list(dict.fromkeys(self.engine.resolve_settings(self.settings)))
        if (index := getattr(options, "inspect", None)) is not None:
            for task in tasks:
                self.inspect(task, index, Path("inspect", f"{file_name(task.name)}_{index}.html"))
            return
        self._add(self.engine, self.workspace.identity, protocol, tasks)

    def run_elsewhere(self, identity: dict[str, Any], protocol: "Protocol", tasks: Sequence[Task]) -> None:
        """For tasks whose `work` needs no engine. `identity` is their reader's."""
        self._add(None, identity, protocol, tasks)

    def _add(
        self, engine: "Engine | None", identity: dict[str, Any], protocol: "Protocol", tasks: Sequence[Task]
    ) -> None:
        from kv_lm_eval.engine.fingerprint import model_origin
        from kv_lm_eval.runs.sweep import Sweep

        options, workspace = self.options, self.workspace
        if options.seed != options.default_seed:
            protocol = replace(protocol, departures={**protocol.departures, "seed": options.seed})
        origin = model_origin(workspace.source)
        workspace.sweeps.append(Sweep(engine, identity, origin, self.settings, protocol, tasks, options.seed))
        if not workspace.deferred:
            workspace.finish(options.dry_run)
