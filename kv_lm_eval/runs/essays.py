"""Prose for haystacks: Paul Graham's essays, or the user's own text."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.downloads import fetching
from kv_lm_eval.runs.files import read_prose
from kv_lm_eval.runs.rows import find_rows, read_texts, rows_stem

OFFICIAL_FILE = "PaulGrahamEssays.json"  # what RULER's download script writes
HUB_COPY = "baber/paul_graham_essays"  # the copy that lm-eval's RULER tasks use
_REMEDY = f"Give --data_dir a folder that holds {OFFICIAL_FILE}, or .txt files in it or in its folder 'essays'."


@dataclass(frozen=True)
class Prose:
    text: str
    label: str
    substitute: bool = False  # not known to be the benchmark's own text


def load_essays(place: Path | None) -> Prose:
    """From the hub, a folder, or one file of text or rows. Rows are joined as the hub's are."""
    if place is None:
        from datasets import load_dataset

        with fetching(f"the essays from the data set {HUB_COPY}", _REMEDY):
            return Prose(" ".join(load_dataset(HUB_COPY, split="train")["text"]), HUB_COPY)
    path = place
    if place.is_dir():
        with suppress(MissingDataError):
            path = find_rows(place, [OFFICIAL_FILE], "the essays")
    if path.is_file() and (stem := rows_stem(path)):
        prose = Prose(" ".join(read_texts(path)), path.name, substitute=stem != Path(OFFICIAL_FILE).stem)
    else:
        paths = [path] if path.is_file() else sorted(path.glob("essays/[!.]*.txt")) or sorted(path.glob("[!.]*.txt"))
        label = ", ".join(each.name for each in paths[:2]) + f" and {len(paths) - 2} more" * bool(paths[2:])
        prose = Prose("\n".join(map(read_prose, paths)), label, substitute=True)
    if not prose.text.strip():
        raise UsageError(f"{place} holds no essays. {_REMEDY}")
    return prose
