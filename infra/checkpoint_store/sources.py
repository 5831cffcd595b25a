"""What a job hands to `save`, as a list of files to stream."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from fleethealth.infra.checkpoint_store.backend import CHUNK_BYTES
from fleethealth.infra.checkpoint_store.records import is_unicode
from fleethealth.schemas.errors import BadInput


@runtime_checkable
class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


Data = bytes | bytearray | memoryview | str | os.PathLike[str] | Readable

MAX_ENTRIES = 100_000


@dataclass(frozen=True)
class SourceFile:
    name: str
    size_bytes: int | None  # None for a file object
    chunks: Iterator[bytes]  # reads nothing until it is asked


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "directory"]
    files: list[SourceFile]
    directories: list[str]


def source_of(data: Data) -> Source:
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        chunks = (bytes(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))
        return Source("file", [SourceFile("data", len(view), chunks)], [])
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Readable):
            return Source("file", [SourceFile("data", None, _rest_of(data))], [])
        hint = "; use save_state_dict for a state_dict" if isinstance(data, dict) else ""
        raise BadInput(
            f"data: expected bytes, a file object or the path of a file or a directory, not {type(data).__name__}{hint}"
        )
    if data == "" or "\0" in os.fspath(data):  # Path("") would be the whole working directory
        raise BadInput("data: a path cannot be empty or hold a NUL")
    path = Path(data)
    with _reported(path):
        return _directory(path) if path.is_dir() else Source("file", [_file(path, path.name)], [])


def _rest_of(file: Readable) -> Iterator[bytes]:
    is_empty = True
    try:
        while isinstance(chunk := file.read(CHUNK_BYTES), bytes | bytearray) and chunk:
            is_empty = False
            yield chunk
    except (OSError, ValueError) as error:
        raise BadInput(f"data: cannot read the file object: {error!r:.500}") from None
    if chunk != b"":  # None is a non-blocking file with more to come
        raise BadInput("data: the file object must be binary and blocking")
    if is_empty:  # a buffer that was not rewound would otherwise become the latest checkpoint
        raise BadInput("data: the file object is at its end; call seek(0) first")


def _directory(root: Path) -> Source:
    source, unread = Source("directory", [], []), [root]
    while unread:
        for path in sorted(unread.pop().iterdir()):
            name = path.relative_to(root).as_posix()
            if path.is_dir() and not path.is_symlink():
                source.directories.append(_checked(name))
                unread.append(path)
            else:
                source.files.append(_file(path, name))
            if len(source.files) + len(source.directories) > MAX_ENTRIES:
                raise BadInput(f"data: {root} holds more than {MAX_ENTRIES:,} files and directories")
    if not source.files:
        raise BadInput(f"data: {root} holds no file")
    return source


def _file(path: Path, name: str) -> SourceFile:
    listed = path.stat()
    if not stat.S_ISREG(listed.st_mode):
        raise BadInput(f"data: {path} is not a regular file or a link to one")
    return SourceFile(_checked(name), listed.st_size, _chunks(path, listed))


def _chunks(path: Path, listed: os.stat_result) -> Iterator[bytes]:
    with _reported(path), path.open("rb") as file:
        while file.tell() <= listed.st_size and (chunk := file.read(CHUNK_BYTES)):
            yield chunk
        if (file.tell(), os.fstat(file.fileno()).st_mtime_ns) != (listed.st_size, listed.st_mtime_ns):
            raise BadInput(f"data: {path} changed while it was being saved")


def _checked(name: str) -> str:
    if not is_unicode(name):
        raise BadInput(f"data: the name {name!r} is not UTF-8")
    return name


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"data: cannot read {str(error.filename or path)[:500]}: {error.strerror}") from None
