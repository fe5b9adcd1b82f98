"""The result store: values by kind and key, in JSON Lines files. Each process appends to a file of its own."""

import gc
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import append_line

FOLDER = "kv-eval-store"
FORMAT = 3  # in 2, plans hold the model's name and the versions; 1 also lacks prompt compression

_BLOCK_BYTES = 2**18
logger = logging.getLogger(__name__)


@contextmanager
def in_bulk() -> Iterator[None]:
    """The cycle collector would walk a million records again and again, and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _parsed(lines: list[bytes]) -> list[Any]:
    """None for a line that is not JSON. Parsing many as one list is faster, and they share their keys' strings."""
    with suppress(ValueError):
        records = json.loads(b"[%s]" % b",".join(lines)) if lines[1:] else [json.loads(lines[0])]
        if len(records) == len(lines):
            return records
    return _parsed(lines[: len(lines) // 2]) + _parsed(lines[len(lines) // 2 :]) if lines[1:] else [None]


class Store:
    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / FOLDER
        self._values: dict[str, dict[str, Any]] = defaultdict(dict)
        self._own = self.folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
        self._read: dict[Path, tuple[int, int]] = {}  # bytes and lines
        self.refresh()

    def __getitem__(self, kind: str) -> dict[str, Any]:
        """The values of one kind by key, oldest first."""
        return self._values[kind]

    @in_bulk()
    def refresh(self) -> None:
        """Reads what other processes have added."""
        for path in sorted(set(self.folder.glob("[!.]*.jsonl")) - {self._own}):
            offset, number = self._read.get(path, (0, 0))
            with path.open("rb") as file:
                file.seek(offset)
                while lines := file.readlines(_BLOCK_BYTES):
                    for line, record in zip(lines, _parsed(lines), strict=True):
                        if self._add(record, line, path, number + 1):
                            offset, number = offset + len(line), number + 1
                    if not lines[-1].endswith(b"\n"):
                        break
            self._read[path] = offset, number

    def _add(self, record: Any, line: bytes, path: Path, number: int) -> bool:
        try:
            version = record["format"]
            if version <= FORMAT:
                self._values[record["kind"]].setdefault(record["key"], record["value"])
                return True
        except (KeyError, TypeError):
            whole = line.endswith(b"\n")  # otherwise it is torn, or still being written
            if whole and line.strip():
                logger.warning("%s, line %d is damaged and was skipped. A rerun makes up for it.", path, number)
            return whole
        raise UsageError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade kv-lm-eval.")

    def put(self, kind: str, key: str, value: Any) -> None:
        """Stores a value at once, unless the key has one: the first wins."""
        if key not in self._values[kind]:
            line = json.dumps({"format": FORMAT, "kind": kind, "key": key, "value": value})
            append_line(self._own, f"{line}\n".encode())
            self._values[kind][key] = json.loads(line)["value"]
