"""Writes into an output folder, and replaces only what its own store wrote there.

The store notes the path and checksum of each file before it is written. Any other file, an edited one included, is
someone else's: it stays as it is, and ours takes a number, as in result_2.json.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from kv_lm_eval.runs.files import digest, replacing
from kv_lm_eval.runs.store import Store

_NAMED_IN_A_WARNING = 5
logger = logging.getLogger(__name__)


def files_under(folder: Path) -> list[Path]:
    """Relative to the folder."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class OutputFolder:
    """Paths are relative to it."""

    def __init__(self, store: Store) -> None:
        self.store, self.path = store, store.folder.parent
        self.moved: dict[Path, Path] = {}  # where a file or folder went whose own place was taken
        self.changed: set[Path] = set()  # the files that this process has written or removed
        # Only these can be outdated. A file that another process writes later may hold results that we lack.
        self.earlier_files = list(store["file"].values())

    def place_of(self, path: Path) -> Path:
        """The whole path of what was written for `path`."""
        for wanted, target in self.moved.items():
            if path.is_relative_to(wanted):
                return self.path / target / path.relative_to(wanted)
        return self.path / path

    def claim(self, path: Path, content: Path, group: str) -> None:
        """Notes that the file at `path` is ours for as long as it equals the file `content`."""
        checksum = _checksum(content)
        self.store.put("file", digest(path.as_posix(), checksum), {"path": path.as_posix(), "group": group})

    def owns(self, path: Path) -> bool:
        if not (self.path / path).is_file():
            return False
        key = digest(path.as_posix(), _checksum(self.path / path))
        if key not in self.store["file"]:
            self.store.refresh()  # another run in this folder may just have written it
        return key in self.store["file"]

    @contextmanager
    def edition(self, group: str) -> Iterator["Edition"]:
        """Writes a group of files anew. Those of its earlier files that are not written again are outdated, and go."""
        edition = Edition(self, group)
        yield edition
        edition.finish()

    def add(self, draft: Path) -> list[Path]:
        """Copies a draft's files to their places, and returns those. Files of other names stay."""
        paths = files_under(draft)
        with self.edition(" ".join(path.as_posix() for path in paths)) as edition:
            edition.add(draft)
        return [self.place_of(path) for path in paths]


@contextmanager
def drafting() -> Iterator[Path]:
    """An empty folder, in which to write files as they are to lie in an output folder."""
    with TemporaryDirectory(prefix="kv-eval-") as draft:
        yield Path(draft)


class Edition:
    def __init__(self, folder: OutputFolder, group: str) -> None:
        self._folder, self._group = folder, group
        self._written: set[Path] = set()
        self._taken: list[Path] = []  # by others' files

    def _would_lose(self, path: Path, draft: Path) -> bool:
        """Whether `path` holds something of others that `draft` does not repeat."""
        present = self._folder.path / path
        if not present.exists() or self._folder.owns(path):
            return False
        return not (present.is_file() and draft.is_file() and _checksum(present) == _checksum(draft))

    def place_folder(self, draft: Path, folder: Path, is_data: Callable[[Path], bool]) -> str:
        """Moves a folder of the draft aside if its files would mix with others' data. Returns what its name gains."""
        for number in count(1):
            suffix = f"_{number}" if number > 1 else ""
            target = folder.with_name(folder.name + suffix)
            present = filter(is_data, files_under(self._folder.path / target))
            if not any(self._would_lose(target / name, draft / folder / name) for name in present):
                break
            self._taken.append(target)
        if suffix:
            (draft / folder).rename(draft / target)
            self._folder.moved[folder] = target
        return suffix

    def add(self, draft: Path) -> None:
        """Copies the files of the folder `draft` to their places."""
        for wanted in files_under(draft):
            path, number = wanted, 1
            while self._would_lose(path, draft / wanted):
                self._taken.append(path)
                number += 1
                path = self._folder.moved[wanted] = wanted.with_stem(f"{wanted.stem}_{number}")
            self._written.add(path)
            present = self._folder.path / path
            if not present.exists() or _checksum(present) != _checksum(draft / wanted):
                self._folder.claim(path, draft / wanted, self._group)
                with replacing(present) as temporary:
                    shutil.copyfile(draft / wanted, temporary)
                self._folder.changed.add(path)

    def finish(self) -> None:
        earlier = {Path(file["path"]) for file in self._folder.earlier_files if file["group"] == self._group}
        for path in earlier - self._written:
            beside_others = any(parent in self._taken for parent in path.parents)
            is_inside = not path.is_absolute() and ".." not in path.parts  # a store may come from anywhere
            if is_inside and not beside_others and self._folder.owns(path):
                self._remove(path)
        if self._taken:
            names = [str(path) for path in self._taken[:_NAMED_IN_A_WARNING]]
            if more := len(self._taken) - len(names):
                names.append(f"{more} more")
            logger.warning(
                "The store in %s did not write these, or they were changed since: %s. They stay as they are, and the "
                "new ones have a number in their name, as in _2.",
                self._folder.path.resolve(),
                ", ".join(names),
            )

    def _remove(self, path: Path) -> None:
        with suppress(OSError):  # at the first folder that is not empty
            (self._folder.path / path).unlink()
            self._folder.changed.add(path)
            for parent in path.parents[:-1]:
                (self._folder.path / parent).rmdir()
