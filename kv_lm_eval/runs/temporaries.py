"""Temporary files. Each is locked while it is written, so one that a killed run left can be told from one in use."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".kv-eval-"
_LOCKS = f"{_PREFIX}{'[0-9a-f]' * 32}.lock"


@contextmanager
def _owning(lock: Path, blocking: bool) -> Iterator[Path]:
    """Yields the lock's temporary path, and removes both afterwards. A process loses its locks when it dies."""
    from filelock import FileLock

    temporary, held = lock.with_suffix(".tmp"), FileLock(lock)
    held.acquire(blocking=blocking)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
        held.release()
        with suppress(OSError):  # Windows keeps a file that another run has open, and that run removes it
            lock.unlink()


@contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A path that is gone afterwards. Those that killed runs left in the folder go first."""
    for lock in folder.glob(_LOCKS):
        with suppress(OSError), _owning(lock, blocking=False):  # refused if it is in use, or another user's
            pass
    with _owning(folder / f"{_PREFIX}{uuid.uuid4().hex}.lock", blocking=True) as temporary:
        yield temporary
