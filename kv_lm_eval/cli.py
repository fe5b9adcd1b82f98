"""The kv-eval command."""

import argparse
import inspect
import sys
from collections.abc import Sequence
from dataclasses import asdict

from kv_lm_eval.errors import UsageError


def list_methods(_: argparse.Namespace) -> None:
    from kv_lm_eval.methods import registered_methods

    for name, method in registered_methods().items():
        defaults = [f"{key}={'auto' if value is None else value}" for key, value in asdict(method()).items()]
        print(f"{name}\n    {inspect.cleandoc(method.__doc__ or '').splitlines()[0]}")
        if defaults:
            print(f"    {'  '.join(defaults)}")
    print("\nEvery method but dense takes ratio (4 keeps a quarter) or budget (entries per layer and KV head).")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kv-eval", description="Measure what KV-cache compression costs a model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("methods", help="list the methods and their parameters").set_defaults(run=list_methods)
    parsed = parser.parse_args(arguments)
    try:
        parsed.run(parsed)
    except UsageError as error:
        print(f"kv-eval: {error}", file=sys.stderr)
        return 2
    return 0
