"""A compressor's folder of files. It is named after the model, and known by the model's weights."""

from pathlib import Path

from kv_lm_eval.errors import UsageError, unknown_name
from kv_lm_eval.prompt import CompressorModel
from kv_lm_eval.runs.files import file_name, read_json

SUFFIX = "_compressed"


def short_name(model: str) -> str:
    return file_name((Path(model).resolve() if Path(model).is_dir() else Path(model)).name)


def _weights_in(folder: Path) -> set[str]:
    """Those that its files were made with, where they say so."""
    settings = (path.with_suffix(".json") for path in folder.glob("*/*.jsonl"))
    return {read_json(path, {}).get("weights") for path in settings if path.is_file()} - {None}


def _own_folder(output_dir: Path, name: str, weights: str | None, remedy: str) -> Path:
    named = output_dir / f"{short_name(name)}{SUFFIX}"
    if weights is None:
        return named
    held = _weights_in(named)
    if weights in held or (named.is_dir() and not held):
        return named
    for folder in sorted(output_dir.glob(f"*{SUFFIX}")):
        if weights in _weights_in(folder):
            return folder
    if held:
        raise UsageError(f"{named} was made with checkpoint {min(held)}, and {name} has other weights. {remedy}")
    return named


def folder_to_write(output_dir: Path, model: CompressorModel) -> Path:
    return _own_folder(output_dir, model.name, model.weights_identity, "Give another --save_dir.")


def folder_to_read(output_dir: Path, given: str | None) -> Path:
    """`given` is a compressor's name, or the folder of its model."""
    present = [path.name.removesuffix(SUFFIX) for path in sorted(output_dir.glob(f"*{SUFFIX}"))]
    if not present:
        raise UsageError(f"{output_dir.resolve()} holds no compressed files. Run compress.py first.")
    if given is None and len(present) > 1:
        raise UsageError(f"Give --compressor, one of {', '.join(present)}.")
    if given is None:
        return output_dir / f"{present[0]}{SUFFIX}"
    weights = CompressorModel(given).weights_identity if is_model_folder(given) else None
    folder = _own_folder(output_dir, given, weights, "Run compress.py with this model first.")
    if not folder.is_dir():
        raise unknown_name("compressor", short_name(given), present)
    return folder


def is_model_folder(name: str) -> bool:
    return any(Path(name, file).is_file() for file in ("config.json", "adapter_config.json"))
