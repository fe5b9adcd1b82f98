"""`kv-eval run`: several suites from one file, with the model loaded once."""

import argparse
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.runs.files import read_text
from kv_lm_eval.sizes import check_size
from kv_lm_eval.source import config_value, is_template, merged, parse_config
from kv_lm_eval.suites import options as shared
from kv_lm_eval.validation import converted

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine

PRESETS = ("minimum", "full", "simcalkv")
_PATHS = ("chat_template", "data_dir", "haystack", "include_path", "lst_checkpoint", "output_dir", "output_file")
_NAMES_OR_PATHS = ("model", "model_name", "dataset")
_ONCE = (  # the same for all suites
    *("model", *shared.SOURCE_OPTIONS, "device", "dtype", "kernels", "fuse"),
    *("output_dir", "output_file", "tolerance"),
)
_OVERRIDES = (*_ONCE, "methods", "limit", "seed", "data_dir", "lst_checkpoint")

logger = logging.getLogger(__name__)


class _SuiteParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def flags(self) -> dict[str, argparse.Action]:
        return {
            flag[2:]: action
            for action in self._actions
            for flag in action.option_strings
            if action.dest not in ("help", "dry_run", "inspect")
        }


def _loader() -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """Otherwise the second of two equal keys would silently replace the first."""
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value} a second time.")
                seen.add(key.value)
            return super().construct_mapping(node, deep)

    return Loader


def _typed_values(node: Any) -> Any:
    """The file is read as text, and a model's config needs numbers."""
    if isinstance(node, dict):
        return {key: _typed_values(value) for key, value in node.items()}
    return [_typed_values(item) for item in node] if isinstance(node, list) else config_value(node)


def _load(name: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The options for all suites, and each suite's own. Paths in a file are relative to it."""
    import yaml

    path = Path(name)
    if not path.is_file() and name not in PRESETS:
        raise UsageError(f"{name} is neither a file nor a preset ({', '.join(PRESETS)}).")
    source = path if path.is_file() else Path(__file__).with_name("presets") / f"{name}.yaml"
    check_size("bytes in a sweep file", source.stat().st_size, name)
    text = read_text(source)
    try:
        content = yaml.load(text, _loader())  # all text, as on a command line
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{name} is not valid YAML: {error}") from None
    suites = content.pop("suites", None) if isinstance(content, dict) else None
    if not (isinstance(suites, list) and suites and all(isinstance(each, dict) and "suite" in each for each in suites)):
        raise UsageError(f"{name} needs a list `suites`, each with a `suite` such as perplexity.")
    for entry in (content, *suites):
        if isinstance(entry.get("config"), dict):
            entry["config"] = json.dumps(_typed_values(entry["config"]))
        for key, value in entry.items():
            if not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
                raise UsageError(
                    f"{name}: {key} should be a value or a list of values. Write h2o:num_sink=4 without spaces."
                )
        for key in entry.keys() & _PATHS:
            if key != "chat_template" or not is_template(str(entry[key])):
                entry[key] = path.parent / Path(str(entry[key])).expanduser()
        for key in entry.keys() & _NAMES_OR_PATHS:
            beside = path.parent / str(entry[key])
            if beside.is_file() if key == "dataset" else beside.is_dir():
                entry[key] = beside
    return content, suites


def _parse(
    entry: Mapping[str, Any], common: Mapping[str, Any], overrides: Mapping[str, Any], taken: set[str]
) -> argparse.Namespace:
    """A suite's options: the command line's over its own, and its own over the file's."""
    commands, parser = shared.installed_commands(), _SuiteParser(allow_abbrev=False)
    suites = sorted(commands.keys() - {"run", "inspect", "train-lst", "calibrate", "delta-k", "check"})
    [suite] = shared.chosen_names("suite", [str(entry["suite"])], suites)
    commands[suite](parser)
    flags, own = parser.flags(), {key: value for key, value in entry.items() if key != "suite"}
    for key in own:
        if key not in flags:
            raise unknown_name("option", key, flags)
        if flags[key].dest in _ONCE:
            raise UsageError(f"{key} is the same for all suites. Give it at the top of the file.")
    taken |= common.keys() & flags
    chosen: dict[str, tuple[str, Any]] = {}
    for key, value in [*common.items(), *own.items(), *overrides.items()]:
        if key not in flags:
            continue
        option = flags[key].dest.replace("budgets", "ratios")  # a ratio replaces a budget, and the reverse
        if key == "data_dir" and option in chosen and chosen[option][0] != key:
            continue  # niah also takes a data folder as its haystack, which is not to replace one that is named
        chosen[option] = key, value
    arguments = []
    for key, value in chosen.values():
        if flags[key].nargs == 0:
            arguments += [f"--{key}"] * converted(key, value, bool)
        else:
            arguments.append(f"--{key}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return parser.parse_args(arguments)


def _methods_with_checkpoints(names: Sequence[str], engine: "Engine", lst_checkpoint: Path | None) -> list[str]:
    """Those that can run on this model. For each of the others, it says why not, and how to make its checkpoint."""
    from kv_lm_eval.methods import Setting

    ready = []
    for name in names:
        try:
            if not (name == "lst" and lst_checkpoint):  # one that the user names must fit, or the run stops
                engine.resolve_settings([Setting.create(name, ratio=2)])
            ready.append(name)
        except UsageError as error:
            logger.warning("Leaving out %s. %s", name, error)
    return ready


def _optional_methods(given: str | list[str]) -> list[str]:
    from kv_lm_eval.methods import method_class
    from kv_lm_eval.methods.checkpoints import Learned

    names = [name.strip().lower() for name in (given.split(",") if isinstance(given, str) else given)]
    for name in names:
        if not issubclass(method_class(name), Learned):
            raise UsageError(f"{name} needs no checkpoint. Give it in methods, not in methods_if_trained.")
    return names


def _run(options: argparse.Namespace) -> None:
    common, entries = _load(options.file)
    overrides = {key: value for key in _OVERRIDES if (value := getattr(options, key)) is not None}
    if "config" in overrides:
        overrides["config"] = json.dumps(merged(parse_config(str(common.get("config", "{}"))), overrides["config"]))
    common.setdefault("output_dir", Path("results", Path(options.file).stem))
    optional = _optional_methods(common.pop("methods_if_trained", []))
    taken = set[str]()
    suites = []
    for number, entry in enumerate(entries, 1):
        try:
            suites.append(_parse(entry, common, overrides, taken))
        except UsageError as error:
            raise UsageError(f"{options.file}, suite {number} ({entry['suite']}): {error}") from None
    for key in common.keys() - taken:
        raise UsageError(f"{options.file}: none of its suites takes {key}.")

    from kv_lm_eval.suites.session import Workspace

    workspace = Workspace(suites[0], deferred=True)
    if optional and options.methods is None:
        checkpoint = overrides.get("lst_checkpoint", common.get("lst_checkpoint"))
        trained = _methods_with_checkpoints(optional, workspace.engine, checkpoint)
        for suite in suites:
            if getattr(suite, "methods", None):
                suite.methods = [*suite.methods, *trained]
    for suite in suites:  # this checks all data and lengths, and runs nothing yet
        suite.workspace = workspace
        suite.run(suite)
    workspace.finish(dry_run=options.dry_run, workbook=True)


def command(parser: argparse.ArgumentParser) -> None:
    """Run several suites from a YAML file or a preset, and write one workbook."""
    parser.add_argument("file", metavar="FILE", help=f"a sweep file, or one of the presets {', '.join(PRESETS)}")
    shared.add_run_options(parser, output_dir="results/<file>")
    parser.add_argument("--methods", type=shared.listed(), help="for every suite")
    parser.add_argument("--data_dir", type=Path, help="a folder with each suite's data, or a folder for each")
    parser.add_argument(
        "--lst_checkpoint", type=Path, help="default: where `kv-eval train-lst` saves one for the model"
    )
    parser.set_defaults(run=_run, **dict.fromkeys(_OVERRIDES))
