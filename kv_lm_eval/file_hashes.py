"""SHA-256 of files. Those of large files are kept on disk, so that a model's weights are read for it only once."""

import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kv_lm_eval.home import home

KEPT_FROM_BYTES = 2**24  # a smaller file is hashed every time
SETTLING_NS = 3 * 10**9  # a file this new could be written again within one tick of its file system's clock
_PROBES, _PROBE_BYTES = 16, 1024


class FileChangedError(OSError):
    """The file is no longer the one that was stamped."""


def _probe(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for number in range(_PROBES):
            file.seek(size * number // _PROBES)
            digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()


@dataclass(frozen=True)
class StampedFile:
    """A file at one moment. Any write moves its change time, which programs cannot set back as they can its mtime."""

    path: Path
    size: int
    inode: int
    modified_ns: int
    changed_ns: int
    probe: str  # of bytes from all over it, for file systems that make up inodes and times

    @classmethod
    def of(cls, path: str | Path) -> "StampedFile":
        path = Path(path).absolute()
        stat = path.stat()
        return cls(path, stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, _probe(path, stat.st_size))

    def _entry(self) -> Path:
        """Where its hash is kept. Its folder counts only where times are too coarse to tell files apart."""
        coarse = self.changed_ns % 10**9 == 0
        place = self.path if coarse else self.path.name
        stamp = ascii((place, self.size, self.inode, self.modified_ns, self.changed_ns, self.probe))
        return home() / "hashes" / hashlib.sha256(stamp.encode()).hexdigest()

    def sha256(self) -> bytes:
        """Of the contents that it had when it was stamped."""
        large = self.size >= KEPT_FROM_BYTES
        with suppress(OSError):
            if large and len(kept := self._entry().read_bytes()) == hashlib.sha256().digest_size:
                return kept
        settled = time.time_ns() - self.changed_ns > SETTLING_NS
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if StampedFile.of(self.path) != self:
            raise FileChangedError(f"{self.path} changed while it was in use.")
        if large and settled:
            with suppress(OSError):  # a read-only home costs only time
                self._entry().parent.mkdir(parents=True, exist_ok=True)
                self._entry().write_bytes(digest)
        return digest


def files_hash(files: Iterable[StampedFile], more: str = "") -> str:
    """Of the files' contents in order, and then of `more`. Their names and places do not count."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        digests = list(pool.map(StampedFile.sha256, files))
    return hashlib.sha256(b"".join(digests) + more.encode()).hexdigest()[:16]
