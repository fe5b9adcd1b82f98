"""The kv-eval command. Packages add commands through the entry-point group kv_lm_eval.commands."""

import argparse
import inspect
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kv_lm_eval.errors import IncompleteError, UsageError
from kv_lm_eval.suites.options import (
    Command,
    add_loading_options,
    add_report_options,
    engine_choices,
    installed_commands,
    model_source,
)


def methods(parser: argparse.ArgumentParser) -> None:
    """List the methods and their parameters."""

    def run(_: argparse.Namespace) -> None:
        from kv_lm_eval.methods import registered_methods
        from kv_lm_eval.plugins import spelling

        unset = {"online": False, "decode_interval": None, "prefill_chunk": None, "rerotate": False, "skip_layers": ()}
        for name, method in registered_methods().items():
            print(f"{name}\n    {inspect.cleandoc(method.__doc__ or '').splitlines()[0]}")
            values = {key: value for key, value in asdict(method()).items() if (key, value) not in unset.items()}
            if values:
                listed = (f"{key}={'auto' if value is None else spelling(value)}" for key, value in values.items())
                print(f"    {'  '.join(listed)}{'  (has an online form)' * getattr(method, 'has_online_form', False)}")
        print(
            "\nMethods with num_sink take ratio (4 keeps a quarter) or budget (entries per layer and KV head), and "
            "rerotate, skip_layers and quantize.\n"
            "Those with an online form also take online, decode_interval and prefill_chunk."
            "\nThe others, but for dense, keep every entry, and take ratio or the parameter that sets their size."
        )

    parser.set_defaults(run=run)


def report(parser: argparse.ArgumentParser) -> None:
    """Write the tables, workbooks and plots of an output folder again, without a model."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.report import print_tables, report_store, write_table_json
        from kv_lm_eval.runs.exports import open_folder
        from kv_lm_eval.runs.scoring import Scorer
        from kv_lm_eval.runs.store import Store

        store = Store(options.folder)
        if not store["plan"] and not store["reading"]:
            raise UsageError(f"{store.folder} holds no run. Give the --output_dir of one.")
        with Scorer(store) as scorer:
            summaries = report_store(scorer, open_folder(scorer), options.tolerance)
        print_tables(summaries, options.tolerance)
        if options.output_file:
            write_table_json(summaries, options.output_file, options.tolerance)

    parser.add_argument("folder", type=Path, metavar="DIR")
    add_report_options(parser)
    parser.set_defaults(run=run)


def selftest(parser: argparse.ArgumentParser) -> None:
    """Check each path that the engine takes on this machine against plain PyTorch, and time it briefly."""

    def run(options: argparse.Namespace) -> None:
        from kv_lm_eval.suites.selftest import run_selftest

        source = None if options.model is None else model_source(options)
        if run_selftest(source, options.device, options.dtype, **engine_choices(options)):
            raise IncompleteError("The self-test failed. Please report it, with all that it printed.")

    add_loading_options(parser, default_model="small random ones, so that nothing is downloaded")
    parser.set_defaults(run=run)


def with_commands(commands: dict[str, Command]) -> Command:
    def add(parser: argparse.ArgumentParser) -> None:
        choices = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, command in commands.items():
            command(choices.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False))

    return add


def run_command(command: Command, arguments: Sequence[str] | None = None) -> int:
    """Runs a command as a program, and returns its exit status."""
    parser = argparse.ArgumentParser(description=command.__doc__, allow_abbrev=False)
    command(parser)
    options = parser.parse_args(arguments)
    log, handler = logging.getLogger("kv_lm_eval"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        options.run(options)
    except (UsageError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("\nStopped. Finished results are stored, and the same command goes on from there.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    own = {"methods": methods, "report": report, "selftest": selftest}
    return run_command(with_commands(installed_commands() | own), arguments)
