"""File objects over a stored file: one that takes checksums as it is written, and one that checks them."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from fleethealth.infra.checkpoint_store.backend import CHUNK_BYTES, Append, Backend
from fleethealth.infra.checkpoint_store.records import BLOCK_BYTES, File


class Checksums:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._whole, self._block = hashlib.sha256(), hashlib.sha256()
        self._full_blocks: list[str] = []

    def add(self, chunk: bytes | memoryview) -> None:
        self._whole.update(chunk)
        rest = memoryview(chunk)
        while rest:
            part = rest[: BLOCK_BYTES - self.size_bytes % BLOCK_BYTES]
            self._block.update(part)
            self.size_bytes, rest = self.size_bytes + len(part), rest[len(part) :]
            if not self.size_bytes % BLOCK_BYTES:
                self._full_blocks.append(self._block.hexdigest())
                self._block = hashlib.sha256()

    def of(self, path: str) -> File:
        blocks = self._full_blocks + ([self._block.hexdigest()] if self.size_bytes % BLOCK_BYTES else [])
        return File(path, self.size_bytes, self._whole.hexdigest(), tuple(blocks) if len(blocks) > 1 else ())


class Upload(io.BufferedIOBase):
    def __init__(self, append: Append) -> None:
        self._append = append
        self.checksums = Checksums()
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.checksums.size_bytes

    def write(self, data: Any, /) -> int:
        if self.closed:
            raise ValueError("write to a closed checkpoint")
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        try:
            for start in range(0, 0 if self.failure else len(view), CHUNK_BYTES):
                self._append(view[start : start + CHUNK_BYTES])
                self.checksums.add(view[start : start + CHUNK_BYTES])
        except BaseException as error:
            self.failure = error
        if self.failure:
            raise self.failure
        return len(view)


@contextmanager
def upload_to(backend: Backend, key: str) -> Iterator[Upload]:
    with backend.create(key) as append, Upload(append) as file:
        try:
            yield file
        finally:
            # torch.save hides a failed write behind an error of its own, and other code may swallow it.
            if file.failure:
                raise file.failure from None


class CheckedFile(io.BufferedIOBase):
    """No byte is handed out before its block has been checked."""

    def __init__(self, size_bytes: int, read_block: Callable[[int], bytes]) -> None:
        self._size_bytes, self._position = size_bytes, 0
        self._read_block = lru_cache(maxsize=3)(read_block)  # a zip's reader goes back and forth to its index
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size_bytes}[whence]
        if position < 0:
            raise OSError("cannot seek to before the start of a checkpoint")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        return b"".join(self._pieces(self._size_bytes if size is None or size < 0 else size))

    read1 = read

    def readinto(self, buffer: Any, /) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        for piece in self._pieces(len(view)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def close(self) -> None:
        self._read_block.cache_clear()
        super().close()

    def __exit__(self, *error: Any) -> None:
        self.close()
        if self._failure:  # torch.load hides a failed read behind an error of its own
            raise self._failure from None

    def _pieces(self, size_bytes: int) -> Iterator[memoryview]:
        if self.closed:
            raise ValueError("read of a closed checkpoint")
        start, end = self._position, min(self._position + size_bytes, self._size_bytes)
        while self._position < end:
            number, offset = divmod(self._position, BLOCK_BYTES)
            try:
                piece = memoryview(self._read_block(number))[offset : offset + end - self._position]
            except Exception as error:
                self._failure, self._position = error, start  # so that a second try skips nothing
                raise
            self._position += len(piece)
            yield piece
