"""Reading users' text and JSON, and writing files that are never seen half-written."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from kv_lm_eval.errors import IncompleteError, MissingDataError, UsageError
from kv_lm_eval.runs.cells import Cell, cell_value
from kv_lm_eval.runs.temporaries import temporary_in
from kv_lm_eval.sizes import check_size

Readable = Path | zipfile.Path
Row = dict[str, Any]
Schema = Mapping[str, Any]  # field -> a type, a union of types, or list[type]
_CANONICAL, _READABLE = json.JSONEncoder(sort_keys=True, default=str), json.JSONEncoder(ensure_ascii=False)


def digest(*values: Any) -> str:
    return hashlib.sha256(_CANONICAL.encode(values).encode()).hexdigest()[:32]


def file_name(text: str) -> str:
    """Text as one harmless path component."""
    return re.sub(r"[^\w.+-]+", "_", text).lstrip(".-")[:80] or "_"


def encodable(text: str) -> str:
    """A lone surrogate, which JSON allows and tokenizers refuse, becomes "?"."""
    return text.encode(errors="replace").decode()


def decoded(content: bytes, where: str, encoding: str = "utf-8-sig") -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = ", line {}".format(content.count(b"\n", 0, error.start) + 1) * (b"\n" in content.strip())
        raise UsageError(f"{where}{line} is not UTF-8. Save the file as UTF-8.") from None


def _open_zstandard(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


@contextmanager
def opened(path: Readable) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed as they are read if its name says so."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    with path.open("rb") as file:
        if decompress is None:
            yield file
            return
        try:
            with decompress(file) as content:
                yield content
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"{path} is damaged, or not a {path.suffix} file: {error}") from None


def read_whole(path: Readable) -> bytes:
    limit = "bytes in a file that is read whole"
    if isinstance(path, Path):
        check_size(limit, path.stat().st_size, path)
    content = io.BytesIO()
    with opened(path) as file:
        while block := file.read(2**24):
            content.write(block)
            check_size(limit, content.tell(), path)
    return content.getvalue()


def read_text(path: Path) -> str:
    return re.sub("\r\n?", "\n", decoded(read_whole(path), str(path)))


def read_prose(path: Path) -> str:
    """Running text, the same however many blank lines an editor left around it."""
    return re.sub(r"\A\s*\n", "", read_text(path)).rstrip() + "\n"


def read_json(path: Path, schema: Schema | None = None) -> Any:
    value = parse_json(read_whole(path), str(path))
    return value if schema is None else checked_row(value, schema, str(path))


def parse_json(content: bytes, where: str) -> Any:
    try:
        return json.loads(decoded(content, where))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if b"\n" in content.strip() else f"column {error.pos + 1}"
        raise UsageError(f"{where} is not valid JSON: {error.msg} ({place}).") from None
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply.") from None


def checked_row(row: Any, schema: Schema, where: str) -> Row:
    """The row, in which CSV cells have the schema's types."""
    if not isinstance(row, dict):
        raise UsageError(f"{where} should be a JSON object.")
    for name, kind in schema.items():
        value = row.get(name)
        if isinstance(value, Cell):
            try:
                value = cell_value(value, kind)
            except ValueError as error:
                raise UsageError(f"{where}: field {name!r} {error}.") from None
            row = row | {name: value}
        if getattr(kind, "__origin__", None) is list:
            fits = isinstance(value, list) and bool(value) and all(isinstance(item, kind.__args__) for item in value)
        else:
            fits = isinstance(value, kind) and not (isinstance(value, float) and not math.isfinite(value))
        if not fits:
            wanted = kind.__name__ if isinstance(kind, type) else kind
            problem = f"should be {wanted}, not {json.dumps(value, default=repr)[:40]}" if name in row else "is missing"
            raise UsageError(f"{where}: field {name!r} {problem}.")
    return row


def find_data(folder: Path, patterns: Sequence[str], title: str) -> Path:
    """The file that matches the first pattern that any does, in the folder or else in one of its folders."""
    if not folder.is_dir():
        raise UsageError(f"--data_dir {folder} is not a folder.")
    for pattern in [*patterns, *(f"*/{pattern}" for pattern in patterns)]:
        match sorted(folder.glob(pattern)):
            case [path]:
                return path
            case [first, second, *_]:
                raise UsageError(f"{title} could be {first} or {second}. Give its own folder as --data_dir.")
    raise MissingDataError(f"{folder} lacks {title}. Add it as {patterns[0]}, or leave out --data_dir to download it.")


def checked_folder(path: Path, option: str) -> None:
    if blocking := next((each for each in (path, *path.parents) if each.is_file()), None):
        raise UsageError(f"{option} {path} is not a folder: {blocking} is a file.")


def append_line(path: Path, line: bytes) -> None:
    """After a torn last line, it starts a new one."""
    with _writing(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.strerror is None:
            raise
        hint = " Close it, if a program has it open." * isinstance(error, PermissionError)
        raise IncompleteError(
            f"Could not write {path}: {error.strerror}.{hint} What was stored stays, and a rerun goes on from there."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once it is written."""
    with _writing(path), temporary_in(path.parent) as temporary:
        yield temporary
        temporary.replace(path)


def _write_pieces(path: Path, pieces: Iterable[str]) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines(pieces)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    _write_pieces(path, [text])


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=4) + "\n")


def write_jsonl(path: Path, rows: Iterable[Row]) -> None:
    _write_pieces(path, (_READABLE.encode(row) + "\n" for row in rows))
