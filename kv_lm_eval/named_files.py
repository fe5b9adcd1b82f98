"""Files and folders that a method's parameters name. Results go by their contents, not by where they lie."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from kv_lm_eval.file_hashes import StampedFile


def _contents(path: Path) -> str:
    if path.is_dir():
        listing = hashlib.sha256()
        for inner in sorted(path.rglob("*")):
            name = inner.relative_to(path)
            if inner.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
                listing.update(os.fsencode(name) + b"\0" + _contents(inner).encode())
        return listing.hexdigest()
    return StampedFile.of(path).sha256().hex() if path.is_file() else ""


@dataclass(frozen=True)
class NamedFile:
    path: Path
    sha256: str  # when the method was made

    @classmethod
    def of(cls, value: object) -> "NamedFile | None":
        """None unless the value names a file, or a folder other than the current one and those above it."""
        if not isinstance(value, str | Path):
            return None
        path = Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 - Path's raises for an unknown ~name
        if not os.path.exists(path) or Path.cwd().is_relative_to(path.resolve()):  # noqa: PTH110 - and for a long name
            return None
        return cls(path, _contents(path))

    @property
    def changed(self) -> bool:
        return _contents(self.path) != self.sha256

    def describe(self) -> str:
        """The name counts too, as a method may go by it. After an edit, the method may have read either version."""
        versions = dict.fromkeys([self.sha256, _contents(self.path)])
        return f"{self.path.name}@{'+'.join(version[:16] for version in versions)}"
